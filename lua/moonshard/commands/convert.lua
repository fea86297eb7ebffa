--- Rewrite a checkpoint in another format, streaming, with no model definition.
local formats = require "moonshard.formats"
local ms = require "moonshard"
local native = require "moonshard.native"
local report = require "moonshard.report"

---@param path string
---@return string[]
local function read_names(path)
  local names = {}
  for line in native.file.read(path):gsub("^\xef\xbb\xbf", ""):gmatch "[^\r\n]+" do
    names[#names + 1] = line:match "^%s*(.*%S)"
  end
  return names
end

---@param words string[]
---@return integer
return function(words)
  local args = ms.args({
    about = "Rewrite a checkpoint in another format. Under mpirun the ranks share the files.",
    { "source", positional = true, required = true, help = "a checkpoint of any format, or a hub name" },
    { "target", positional = true, required = true, help = "the folder to write; for --to torch, the file" },
    { "to", required = true, choices = formats.names, help = "the format to write" },
    { "like", type = "string", help = "a checkpoint whose keys, prefix, groups and side files the output is to have" },
    { "missing", choices = { "error", "keep" }, help = "keep copies weights that the source lacks from --like" },
    { "order", type = "string", help = "a file of parameter names, one a line, for optimizer state kept by position" },
    { "config", type = "string", help = "a folder or hub model with config.json, if the source has none" },
    { "tokenizer", type = "string", help = "a folder or hub model with tokenizer.json, if the source has none" },
    { "strip_prefix", type = "string", help = "a prefix to take off the names" },
    { "weights_only", default = false, help = "leave out optimizer state and other tensors" },
    { "dtype", choices = { "fp32", "bf16", "fp16" }, help = "round the weights to this" },
  }, words)
  local source = report.open(args.source, {
    config = args.config, tokenizer = args.tokenizer, strip_prefix = args.strip_prefix,
  })
  if args.weights_only then source = source:select { kind = "weight" } end
  if args.dtype then source = require("moonshard.transform").cast(source, args.dtype, { kind = "weight" }) end
  local order = args.order and read_names(args.order) or nil ---@type string[]?
  if order and (args.to == "native" or args.to == "hf") then
    if not (source.optimizer and source.optimizer.doubt) then
      ms.refuse("--order names optimizer state that is kept by position, and %s has none in doubt", args.source)
    end
    source, order = require("moonshard.pytorch.order")(source, order), nil
  end
  ms.write(source, args.target, { format = args.to, like = args.like, missing = args.missing, order = order })
  report.print { ("wrote %s (%s)"):format(args.target, args.to) }
  return 0
end
