--- Samples cut from one long run of tokens: a token file, or the tokens of a text or JSONL file. All local.
local cache = require "moonshard.data.cache"
local check = require "moonshard.check"
local native = require "moonshard.native"

local stream = {}

local PART_BYTES = 1 << 20

--- Where a data object's samples lie.
---@class moonshard.Samples
---@field count integer
---@field fingerprint string
---@field file any the token file
---@field marked boolean? the file marks tokens that are no targets
---@field locate fun(sample: integer): integer, integer, string its first token, its count of tokens, and its origin
---@field records table? see `data.records`

--- Tokenizes a file unless that was done before. Returns the path of its token file.
---@param path string
---@param tokenizer moonshard.Tokenizer
---@param field string? for JSONL, the member that holds each document
---@return string
function stream.tokenize(path, tokenizer, field)
  if field and not tokenizer.eos then
    check.refuse("the documents of %s need a token to end each, and the tokenizer names none. Give eos_token in "
      .. "%s/tokenizer_config.json.", path, tokenizer.folder)
  end
  local kind = field and ("jsonl %d %s"):format(tokenizer.eos, field) or "text"
  return cache.folder({ kind, tokenizer.fingerprint, cache.content_hash(path) }, function(folder)
    local started = native.host.clock()
    tokenizer.native:tokenize_file(path, folder .. "/tokens.npy", PART_BYTES, field, tokenizer.eos)
    local _, count = native.data.open(folder .. "/tokens.npy")
    io.stderr:write(("Tokenized %s: %d tokens in %.1f s\n"):format(path, count, native.host.clock() - started))
  end) .. "/tokens.npy"
end

--- Sample i is tokens seq * i to seq * i + seq, both included.
---@param token_path string
---@param name string the user's file
---@param seq integer
---@return moonshard.Samples
function stream.open(token_path, name, seq)
  local file, count = native.data.open(token_path)
  if count <= seq then
    check.refuse("%s has %d tokens, and a sample needs seq + 1, where seq is %d. Give more data or a "
      .. "shorter seq.", name, count, seq)
  end
  return {
    count = (count - 1) // seq,
    fingerprint = file:fingerprint(),
    file = file,
    locate = function(sample) return sample * seq, seq + 1, ("%s, from token %d"):format(name, sample * seq) end,
  }
end

return stream
