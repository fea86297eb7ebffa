-- How fast a text file is tokenized, for each second of processor time.
local ms = require "moonshard"
local native = require "moonshard.native"

local args = ms.args {
  about = "Tokenize a text file without the cache, and print the rate.",
  { "text", type = "string", required = true, help = "a UTF-8 file of some tens of megabytes" },
  { "tokenizer", default = "hf://openai-community/gpt2", help = "hub name, folder or tokenizer.json" },
}

local tokenizer, output = require("moonshard.tokenizer").open(args.tokenizer), os.tmpname()
local started = os.clock()
tokenizer.native:tokenize_file(args.text, output, 1 << 20)
local seconds, megabytes = os.clock() - started, select(2, native.file.stat(args.text)) / 1e6
local _, count = native.data.open(output)
native.file.remove(output)
print(("%.1f MB, %d tokens, %.1f MB/s a core"):format(megabytes, count, megabytes / seconds))
