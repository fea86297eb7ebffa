--- Adds LoRA's adapters to the weights that they adapt, as those are read. Local, unless `get` is not.
local native = require "moonshard.native"

local merge = {}

--- The set of the thin matrices' names.
---@param adapter moonshard.Adapter
---@return table<string, true>
function merge.adapter_names(adapter)
  local found = {}
  for _, layer in pairs(adapter.layers) do found[layer.a], found[layer.b] = true, true end
  return found
end

--- The entries without adapters.
---@param entries moonshard.Entry[]
---@param adapter moonshard.Adapter
---@param get fun(name: string): moonshard.Tensor gives one of the thin matrices
---@return moonshard.Entry[]
function merge.entries(entries, adapter, get)
  local is_adapter, kept = merge.adapter_names(adapter), {}
  for _, entry in ipairs(entries) do
    local layer, reader = adapter.layers[entry.name], entry.reader
    if entry.kind == "weight" and not is_adapter[entry.name] then
      if layer then
        reader = native.low_rank.add(reader, get(layer.b), get(layer.a), adapter.alpha / adapter.rank, layer.transposed)
      end
      kept[#kept + 1] = { name = entry.name, kind = "weight", aliases = entry.aliases, reader = reader }
    end
  end
  return kept
end

--- The weights of a LoRA run's checkpoint as those of a plain model; any other source as it is.
---@param source moonshard.Source
---@return moonshard.Source
function merge.source(source)
  if not source.adapter or source.mesh then return source end
  local entries = merge.entries(source.entries, source.adapter, function(name) return source:get(name) end)
  return source:derive { entries = entries, adapter = false, optimizer = false }
end

return merge
