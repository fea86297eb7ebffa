--- What a write may replace. All local.
local check = require "moonshard.check"
local formats = require "moonshard.formats"
local names = require "moonshard.store.names"
local native = require "moonshard.native"
local paths = require "moonshard.store.paths"
local side_files = require "moonshard.store.side_files"

local replace = {}

local CONFIG_FILES, TOKENIZER_FILES = names.set(side_files.CONFIG), names.set(side_files.TOKENIZER)
local CHECKPOINT_FILES = {
  "^manifest%.json$", "^%a+%-%d+%.bin$", "^model.*%.safetensors$", "^adapter_model.*%.safetensors$", "%.index%.json$",
  "%.distcp$", "^%.metadata$", "^meta%.pt$", "^pytorch_model.*%.bin$",
}

--- Whether a file of this name in a checkpoint's folder is one that a write would have made.
---@param name string
---@return boolean
function replace.is_checkpoint_file(name)
  for _, pattern in ipairs(CHECKPOINT_FILES) do
    if name:find(pattern) then return true end
  end
  return CONFIG_FILES[name] or TOKENIZER_FILES[name] or false
end

--- The first thing in a folder that is no part of a checkpoint.
---@param folder string
---@return string?
function replace.foreign(folder)
  for _, name in ipairs(native.file.stat(folder) == "folder" and native.file.list(folder) or {}) do
    if not replace.is_checkpoint_file(name) then return name end
  end
  return nil
end

--- Any zip archive starts as a `torch.save` file does, so one file counts only if it opens.
---@param path string
---@param kind "file"|"folder"
---@return boolean
local function is_checkpoint(path, kind)
  local format = formats.detect(path, kind)
  if format ~= formats.get "torch" or kind == "folder" then return format ~= nil end
  local opens = pcall(formats.get("torch").open, path, kind)
  native.store.close_files()
  return opens
end

--- Refuses to replace anything but a checkpoint, or a folder that holds more than one's files.
---@param path string
function replace.approve(path)
  local kind, foreign = native.file.stat(path), replace.foreign(path)
  if not kind or kind == "folder" and #native.file.list(path) == 0 then return end
  if foreign then
    check.refuse("cannot write %s: it would be replaced as a whole, and it holds %s, which is no part of a "
      .. "checkpoint.\n  Move that away, or choose another path.", path, foreign)
  elseif not is_checkpoint(path, kind) then
    check.refuse("cannot write %s: a %s that is not a checkpoint is there.\n  Move it away, or choose another path.",
      path, kind)
  end
end

--- Refuses to replace a checkpoint that is being read, or one of its files.
---@param path string
---@param inputs string[]
function replace.protect(path, inputs)
  local folder, name = paths.split(path)
  local is_member = native.file.stat(path) == "file" and (replace.is_checkpoint_file(name) or name:find "%-of%-%d+%.")
  for _, input in ipairs(inputs) do
    local home = input:find "%.index%.json$" and paths.split(input) or input
    if paths.within(input, path) or is_member and native.file.resolve(folder) == native.file.resolve(home) then
      check.refuse("cannot write %s: it would replace %s%s, which these tensors came from.\n  Choose another path.",
        path, paths.within(input, path) and "" or "a file of ", input)
    end
  end
end

return replace
