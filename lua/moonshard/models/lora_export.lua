--- What `model:export` writes for a definition from `ms.models.lora`. Collective, inside that call.
local check = require "moonshard.check"
local merge = require "moonshard.models.lora_merge"
local native = require "moonshard.native"

--- The text of `adapter_config.json`.
---@param definition table
---@return string
local function peft_config(definition)
  local adapter, modules, transposed = definition.adapter, {}, false
  for index, name in ipairs(check.sorted_keys(adapter.layers)) do
    modules[index], transposed = adapter.layers[name].module, transposed or adapter.layers[name].transposed
  end
  local base = definition.source and definition.source.path
  local id = base and require("moonshard.hub").name_of(base)
  return native.json.encode({
    peft_type = "LORA", task_type = "CAUSAL_LM", inference_mode = true,
    base_model_name_or_path = id or base and native.file.resolve(base),
    r = adapter.rank, lora_alpha = adapter.alpha, lora_dropout = 0.0, bias = "none",
    target_modules = modules, fan_in_fan_out = transposed,
  }, { indent = 2 }) .. "\n"
end

---@param entries table[] the live weights
---@param form "merge"|"peft"? merged unless said
---@param model table
---@return table[] entries
---@return table? layout what differs from a model's folder
return function(entries, form, model)
  if form ~= "peft" then
    return merge.entries(entries, model.definition.adapter, function(name) return model:get(name) end)
  end
  local is_adapter, kept = merge.adapter_names(model.definition.adapter), {}
  for _, entry in ipairs(entries) do
    if is_adapter[entry.name] then
      kept[#kept + 1] = { name = "base_model.model." .. entry.name, kind = "weight", reader = entry.reader }
    elseif not entry.frozen or model.optimizer and (model.optimizer.updates[entry.name] or 0) > 0 then
      check.refuse('model:export: %s was unfrozen, and an adapter would leave its changes out. Use adapter = "merge".',
        entry.name)
    end
  end
  local side_files = { ["adapter_config.json"] = peft_config(model.definition) }
  return kept, { side_files = side_files, dtype = "fp32", single_file = true }
end
