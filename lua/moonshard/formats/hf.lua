--- safetensors: one file, or a Hugging Face folder with one or many.
local check = require "moonshard.check"
local names = require "moonshard.store.names"
local native = require "moonshard.native"
local paths = require "moonshard.store.paths"

local hf = { options = { like = "source?", shard_bytes = "count?" } }

local SHARD_BYTES = 5000000000

--- The file that a folder is entered by: what transformers looks for, in its order, or else the only candidate.
---@param folder string
---@return string?
local function entry_file(folder)
  local held, indexes, weights = native.file.list(folder), {}, {}
  local has = names.set(held)
  if has["model.safetensors"] then return "model.safetensors" end
  if has["model.safetensors.index.json"] then return "model.safetensors.index.json" end
  for _, name in ipairs(held) do
    indexes[#indexes + 1] = name:match ".*%.safetensors%.index%.json$"
    weights[#weights + 1] = name:match ".*%.safetensors$"
  end
  if #indexes == 1 then return indexes[1] end
  return #weights == 1 and not weights[1]:find "%-of%-%d+%." and weights[1] or nil
end

---@param path string
---@param kind "file"|"folder"
---@param head string
---@return boolean
function hf.detect(path, kind, head)
  if kind == "folder" then return entry_file(path) ~= nil end
  return head:sub(6, 9) == "\0\0\0{"
    or path:find "%.safetensors$" ~= nil
    or path:find "%.safetensors%.index%.json$" ~= nil
end

--- The file of each tensor, and the list of those files.
---@param path string
---@return table<string, string>
---@return string[]
local function read_weight_map(path)
  local index, files = native.json.decode(native.file.read(path), { name = path }), {}
  local map = check.value("weight_map in " .. path, type(index) == "table" and index.weight_map or nil, "table")
  for _, key in ipairs(check.sorted_keys(map)) do
    files[check.value(("the file of %s in %s"):format(key, path), map[key], "string")] = true
  end
  return map, check.sorted_keys(files)
end

---@param path string
---@param kind "file"|"folder"
---@return moonshard.SourceFields
function hf.open(path, kind)
  local folder, name = paths.split(kind == "file" and path or path .. "/" .. entry_file(path))
  local map, files, found = {}, { name }, {}
  if name:find "%.index%.json$" then
    map, files = read_weight_map(folder .. "/" .. name)
  end
  local entries = native.store.open_safetensors(folder, files):tensors()
  for _, entry in ipairs(entries) do
    entry.name, entry.kind, found[entry.key] = entry.key, "weight", true
  end
  for _, key in ipairs(check.sorted_keys(map)) do
    if not found[key] then
      check.refuse("%s/%s is damaged: it lacks %s, which %s puts there", folder, map[key], key, name)
    end
  end
  return { format = "hf", path = path, entries = entries, folder = folder }
end

---@class moonshard.HfTensor
---@field key string
---@field reader any
---@field dtype string
---@field size_bytes integer

--- The weights, under the keys that they get.
---@param source moonshard.Source
---@param options table
---@return moonshard.HfTensor[]
local function list_weights(source, options)
  local own, like_keys, tensors = {}, {}, {}
  for _, entry in ipairs(source.entries) do
    own[entry.name] = entry.kind == "weight" or own[entry.name] or nil
  end
  for _, entry in ipairs(options.like and options.like.entries or {}) do
    if entry.kind == "weight" then like_keys[entry.name] = options.like.format == "hf" and entry.key or entry.name end
  end
  local translate = names.match("ms.write with like", own, like_keys)
  for _, entry in ipairs(source.entries) do
    if entry.kind == "weight" then
      local name, dtype = translate(entry.name), options.dtype or entry.dtype
      local size_bytes = native.store.dtype_bytes[dtype]
      for _, size in ipairs(entry.shape) do
        size_bytes = size_bytes * size
      end
      tensors[#tensors + 1] =
        { key = like_keys[name] or name, reader = entry.reader, dtype = dtype, size_bytes = size_bytes }
    end
  end
  if #tensors == 0 then check.refuse("cannot write safetensors: %s has no weights", source.path) end
  return tensors
end

--- Wide elements go first, so that every tensor is aligned.
---@param file table
---@param tensors moonshard.HfTensor[]
local function write_file(file, tensors)
  local ordered, header, end_bytes = {}, { __metadata__ = { format = "pt" } }, 0
  for _, width in ipairs { 8, 4, 2, 1 } do
    for _, tensor in ipairs(tensors) do
      ordered[#ordered + 1] = native.store.dtype_bytes[tensor.dtype] == width and tensor or nil
    end
  end
  for _, tensor in ipairs(ordered) do
    if header[tensor.key] then check.refuse("cannot write safetensors: the key %s is taken", tensor.key) end
    header[tensor.key] = {
      dtype = native.store.safetensors_dtypes[tensor.dtype],
      shape = setmetatable(tensor.reader.shape, native.json.array),
      data_offsets = { end_bytes, end_bytes + tensor.size_bytes },
    }
    end_bytes = end_bytes + tensor.size_bytes
  end
  local text = native.json.encode(header)
  file:write(string.pack("<s8", text .. (" "):rep(-#text % 8)))
  for _, tensor in ipairs(ordered) do
    file:tensor(tensor.reader, { dtype = tensor.dtype })
  end
  file:close()
end

---@param output moonshard.Output
---@param tensors moonshard.HfTensor[]
---@param options table
local function write_shards(output, tensors, options)
  local stem, shards, used_bytes, total_bytes, map = options.stem or "model", {}, 0, 0, {}
  for _, tensor in ipairs(tensors) do
    if #shards == 0 or used_bytes + tensor.size_bytes > (options.shard_bytes or SHARD_BYTES) then
      shards[#shards + 1], used_bytes = {}, 0
    end
    table.insert(shards[#shards], tensor)
    used_bytes, total_bytes = used_bytes + tensor.size_bytes, total_bytes + tensor.size_bytes
  end
  if #shards == 1 then return write_file(output:create(stem .. ".safetensors"), tensors) end
  for number, shard in ipairs(shards) do
    local name = ("%s-%05d-of-%05d.safetensors"):format(stem, number, #shards)
    write_file(output:create(name), shard)
    for _, tensor in ipairs(shard) do
      map[tensor.key] = name
    end
  end
  local index = { metadata = { total_size = total_bytes }, weight_map = map }
  output:create(stem .. ".safetensors.index.json"):write(native.json.encode(index, { indent = 2 }) .. "\n")
end

--- Export also passes the options `dtype` and `stem`.
---@param source moonshard.Source
---@param output moonshard.Output
---@param options table
function hf.write(source, output, options)
  local tensors = list_weights(source, options)
  if output.path:find "%.safetensors$" then
    if options.shard_bytes then
      check.refuse("shard_bytes needs a folder to write to, and %s names one file", output.path)
    end
    return write_file(output:create(), tensors)
  end
  output:side_files(source, options.like, options.dtype)
  write_shards(output, tensors, options)
end

return hf
