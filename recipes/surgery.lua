-- Keep, drop, rename and round a checkpoint's tensors, and write the result in any format.
-- Nothing is read until it is written, so a checkpoint of any size and architecture will do.
local ms = require "moonshard"

local args = ms.args {
  about = "Keep, drop, rename and round a checkpoint's tensors, in that order, and write the result.",
  { "from", type = "string", required = true, help = "hub name, folder or checkpoint" },
  { "out", type = "string", required = true, help = "the folder to write; for --to torch, the file" },
  { "to", choices = { "native", "hf", "dcp", "torch" }, help = "(default: by --like or --out's ending, else native)" },
  { "config", type = "string", help = "a folder or hub model with config.json, if --from has none" },
  { "tokenizer", type = "string", help = "a folder or hub model with tokenizer.json, if --from has none" },
  { "like", type = "string", help = "a checkpoint whose keys, prefix, groups and side files the output is to have" },
  { "weights_only", default = false, help = "leave out the optimizer's state" },
  { "keep", type = "list", help = "patterns of names to keep, such as '*.layers.*'" },
  { "drop", type = "list", help = "patterns of names to drop, with their optimizer state" },
  { "rename", type = "list", help = "OLD=NEW, to replace that text in every name" },
  { "dtype", choices = { "fp32", "bf16", "fp16" }, help = "round the weights to this" },
}

local source = ms.open(args.from, { config = args.config, tokenizer = args.tokenizer })
if args.weights_only then source = source:select { kind = "weight" } end
if args.keep then source = source:select { match = args.keep } end
if args.drop then source = source:drop(args.drop) end
for _, rule in ipairs(args.rename or {}) do
  local old, new = rule:match "^([^=]+)=(.*)$"
  if not old then ms.refuse("--rename %s must have the form OLD=NEW", rule) end
  local pattern, replaced = old:gsub("%p", "%%%0"), 0
  source = source:rename(function(name)
    local renamed, count = name:gsub(pattern, function() return new end)
    replaced = replaced + count
    return renamed
  end)
  if replaced == 0 then ms.refuse("--rename %s: no name contains %s", rule, old) end
end
if args.dtype then source = source:cast(args.dtype, { kind = "weight" }) end

ms.write(source, args.out, { format = args.to, otherwise = "native", like = args.like })
ms.print("wrote " .. args.out)
