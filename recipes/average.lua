-- Average the weights of checkpoints, in any formats, into one.
local ms = require "moonshard"

local args = ms.args {
  about = "Average the weights of checkpoints. The result has no optimizer state.",
  { "from", type = "list", required = true, help = "the checkpoints; the first gives names, dtypes and config" },
  { "weights", type = "list", of = "number", help = "each checkpoint's share (default: equal)" },
  { "out", type = "string", required = true, help = "the folder to write; for --to torch, the file" },
  { "to", choices = { "native", "hf", "dcp", "torch" }, help = "(default: by --like or --out's ending, else hf)" },
  { "config", type = "string", help = "a folder or hub model with config.json, if the first checkpoint has none" },
  { "tokenizer", type = "string", help = "a folder or hub model with tokenizer.json, if the first has none" },
  { "like", type = "string", help = "a checkpoint whose keys, prefix, groups and side files the output is to have" },
  { "dtype", choices = { "fp32", "bf16", "fp16" }, help = "round the result to this" },
}

local sources = {}
for i, path in ipairs(args.from) do
  sources[i] = ms.open(path, i == 1 and { config = args.config, tokenizer = args.tokenizer } or nil)
end
local mean = ms.average(sources, args.weights)
if args.dtype then mean = mean:cast(args.dtype) end

ms.write(mean, args.out, { format = args.to, otherwise = "hf", like = args.like })
ms.print(("wrote the mean of %d checkpoints to %s"):format(#sources, args.out))
