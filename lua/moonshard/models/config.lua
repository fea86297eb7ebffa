--- Reads the settings of a config.json, and refuses those that a model cannot honour. All local.
local check = require "moonshard.check"
local native = require "moonshard.native"

---@class moonshard.ModelConfig
---@field name string names it in refusals
---@field values table
local Config = {}
Config.__index = Config

---@param values table
---@param name string
---@return moonshard.ModelConfig
function Config.new(values, name) return setmetatable({ values = values, name = name }, Config) end

--- A setting as it is stored. A JSON null or an empty object counts as absent, as in transformers.
---@param key string
---@return any
function Config:stored(key)
  local value = self.values[key]
  if value == native.json.null or type(value) == "table" and next(value) == nil then return nil end
  return value
end

--- A setting of a kind. The default is transformers'; without one the setting is required.
---@param key string
---@param kind moonshard.Kind
---@param default? any
---@return any
function Config:get(key, kind, default)
  local value = self:stored(key)
  if value == nil then value = default end
  return check.value(self.name .. ": " .. key, value, kind)
end

--- Refuses a setting unless it is absent or one of the values given. Returns it, or the first of them.
---@param key string
---@param ... any
---@return any
function Config:only(key, ...)
  local value, shown = self:stored(key), {}
  if value == nil then return (...) end
  for index, supported in ipairs { ... } do
    if value == supported then return value end
    shown[index] = check.show(supported)
  end
  check.refuse("%s: %s is %s, which changes the maths and which this model lacks. It supports %s.", self.name, key,
    type(value) == "table" and "set" or check.show(value),
    #shown > 0 and table.concat(shown, ", ") or "only models without it")
end

--- Refuses unless one size is a whole number of times another. Returns that number.
---@param whole_key string
---@param whole integer
---@param part_key string
---@param part integer
---@return integer
function Config:divide(whole_key, whole, part_key, part)
  if whole % part ~= 0 then
    check.refuse("%s: %s is %d, and must be a multiple of %s, which is %d", self.name, whole_key, whole, part_key, part)
  end
  return whole // part
end

return Config
