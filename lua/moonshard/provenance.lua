--- What a checkpoint records so that its run can be repeated: the recipe, its modules and its options. All local.
local native = require "moonshard.native"

local provenance = {}

---@class moonshard.Provenance
---@field version string of moonshard
---@field recipe? { name: string, text: string }
---@field modules table<string, string> the text of each module that was required from the recipe's folder, by name
---@field options table<string, any> what `ms.args` returned, defaults included

---@type moonshard.Provenance
local record = { version = native.host.version, modules = {}, options = {} }

--- A deep copy that JSON can hold: bytes that are not UTF-8 become Lua escapes.
---@param value any
---@return any
local function plain_copy(value)
  if type(value) == "string" and not utf8.len(value) then
    return (value:gsub("[\128-\255]", function(byte) return "\\" .. byte:byte() end))
  end
  if type(value) ~= "table" then return value end
  local copy = setmetatable({}, getmetatable(value))
  for key, item in pairs(value) do copy[key] = plain_copy(item) end
  return copy
end

--- Starts the record of a recipe.
---@param name string
---@param text string
function provenance.set_recipe(name, text)
  record.recipe, record.modules, record.options = { name = name, text = text }, {}, {}
end

---@param name string as given to `require`
---@param text string
function provenance.add_module(name, text) record.modules[name] = text end

---@param options table<string, any>
function provenance.set_options(options) record.options = plain_copy(options) end

--- One of the recipe's options, or nil.
---@param name string
---@return any
function provenance.option(name) return record.options[name] end

--- The record as it stands.
---@return moonshard.Provenance
function provenance.current() return plain_copy(record) end

return provenance
