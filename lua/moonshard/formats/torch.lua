--- One `torch.save` file, or a Hugging Face folder with `pytorch_model.bin` or its shards.
local archive = require "moonshard.pytorch.archive"
local check = require "moonshard.check"
local lightning = require "moonshard.pytorch.lightning"
local load = require "moonshard.pytorch.load"
local native = require "moonshard.native"
local python = require "moonshard.pytorch.python"
local read_state = require "moonshard.pytorch.read_state"
local write_state = require "moonshard.pytorch.write_state"

local SINGLE, INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"

local torch = {
  options = write_state.options,
  detect = function(path, kind, head)
    if kind == "file" then return head:sub(1, 4) == "PK\3\4" or load.is_legacy(head) or path:sub(-#INDEX) == INDEX end
    return native.file.stat(path .. "/" .. SINGLE) == "file" or native.file.stat(path .. "/" .. INDEX) == "file"
  end,
}

--- The tensors that the index lists, from the files that it names.
---@param folder string
---@param name string
---@return table
local function load_shards(folder, name)
  local path = folder .. "/" .. name
  local index = native.json.decode(native.file.read(path), { name = path })
  local map = check.value(path .. ": weight_map", type(index) == "table" and index.weight_map or nil, "table")
  local root, loaded, found = python.dict(), {}, {}
  for _, key in ipairs(check.sorted_keys(map)) do
    local file = check.value(("%s: the file of %s"):format(path, key), map[key], "string")
    if not loaded[file] then
      loaded[file] = true
      python.each_child(python.pairs_of(load.file(folder, file)) or {}, function(holder, place, stored)
        if map[stored] == file then found[stored] = true; python.add(root, stored, holder[place]) end
      end)
    end
    if not found[key] then check.refuse("cannot open %s: it says that %s is in %s, which lacks it", path, key, file) end
  end
  return root
end

function torch.open(path, kind)
  local folder, name = path:match "^(.*)/([^/]*)$"
  if kind == "folder" then
    folder, name = path, native.file.stat(path .. "/" .. SINGLE) and SINGLE or INDEX
  elseif not folder then
    folder, name = ".", path
  end
  local root = (name:sub(-#INDEX) == INDEX and load_shards or load.file)(folder == "" and "/" or folder, name)
  local fields = read_state(root, path, { format = "torch" })
  if name == SINGLE or name == INDEX then fields.folder = folder end
  return fields
end

function torch.write(source, output, options)
  local root = write_state.compose(source, options, "torch")
  lightning.as_file(root)
  local file = output:create()
  archive.write(file, root)
  file:close()
end

return torch
