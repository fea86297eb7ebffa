--- Model definitions for Hugging Face architectures. All local.
local check = require "moonshard.check"
local config_reader = require "moonshard.models.config"

local models = {}

--- The module under moonshard.models that builds each `model_type`.
local FAMILIES = { gpt2 = "gpt2", llama = "llama", qwen2 = "llama", qwen3 = "llama" }

--- The definition that a source's `config.json` describes: GPT-2, Llama, Qwen2 or Qwen3. A feature that changes the
--- maths and that the model lacks is refused by name. Dropout is off unless `dropout` gives its rate, whatever the
--- config says. Local.
---@param source table a source from `ms.open`, or the contents of a `config.json`
---@param options? { dropout: number? }
---@return table definition
function models.from(source, options)
  options = check.options("ms.models.from", options, { dropout = "fraction?" })
  local is_source = getmetatable(check.value("ms.models.from: the source", source, "source|table")) ~= nil
  local stored = is_source and source:config() or source
  local config = config_reader.new(stored, is_source and "config.json of " .. tostring(source.path) or "config")

  local family = FAMILIES[stored.model_type]
  if not family then
    check.refuse("%s has model_type %s, and the built-in models are: %s. Write a definition for it; inspect, diff and "
      .. "convert need none.", config.name, check.show(stored.model_type),
      table.concat(check.sorted_keys(FAMILIES), ", "))
  end
  config:only("quantization_config")
  config:only("is_causal", true)
  config:only("add_cross_attention", false)
  config:only("pruned_heads")

  local definition = require("moonshard.models." .. family)(config, options.dropout or 0)
  definition.config, definition.source, definition.dropout = stored, is_source and source or nil, options.dropout or 0
  function definition.loss(p, micro_batch)
    return require("moonshard").ops.cross_entropy(definition.forward(p, micro_batch), micro_batch.targets)
  end
  return definition
end

--- A definition with low-rank adapters on some of its linear layers, and every other weight frozen. Local.
---@param definition table
---@param options { rank: integer, alpha: number?, targets: moonshard.Pattern?, transposed: boolean? }
---@return table definition
function models.lora(definition, options) return require "moonshard.models.lora"(definition, options) end

return models
