--- Byte-level BPE tokenizers from `tokenizer.json`. All local.
local check = require "moonshard.check"
local native = require "moonshard.native"

local tokenizer = {}

---@class moonshard.Tokenizer
---@field size integer the highest id, plus 1
---@field eos integer? the id that ends a document, if the tokenizer's files name one
---@field leading integer[] the ids that `encode` puts before a text, such as Llama 3's `<|begin_of_text|>`
---@field folder string where its files are
---@field fingerprint string a hash of `tokenizer.json`
---@field chat_template string? the Jinja source that its files give
---@field native any
local Tokenizer = { __name = "moonshard.tokenizer" }
Tokenizer.__index = Tokenizer

--- The ids of UTF-8 text, as the `tokenizers` library gives them. With `add_special = false` the tokens that the
--- tokenizer puts around a text are left out. Local.
---@param text string
---@param options? { add_special: boolean? }
---@return integer[]
function Tokenizer:encode(text, options)
  check.value("tokenizer:encode: the object before the colon", self, "tokenizer")
  options = check.options("tokenizer:encode", options, { add_special = "boolean?" })
  return self.native:encode(check.value("tokenizer:encode: the text", text, "string"), options.add_special ~= false)
end

--- The text of a list of ids. Bytes that are no whole character become U+FFFD, and ids past the tokenizer's size
--- give nothing. Local.
---@param ids integer[]
---@param options? { skip_special: boolean? }
---@return string
function Tokenizer:decode(ids, options)
  check.value("tokenizer:decode: the object before the colon", self, "tokenizer")
  options = check.options("tokenizer:decode", options, { skip_special = "boolean?" })
  return self.native:decode(check.value("tokenizer:decode: the list of ids", ids, "table"), options.skip_special)
end

---@param folder string
---@param name string
---@return table
local function read_side_file(folder, name)
  local path = folder .. "/" .. name
  if native.file.stat(path) ~= "file" then return {} end
  local value, problem = native.data.decode((native.file.read(path):gsub("^\xef\xbb\xbf", "")))
  if problem then check.refuse("%s is not valid JSON: %s", path, problem) end
  return check.value(path, value, "table")
end

--- The token that the tokenizer's own files name, else the model's, else the default of GPT-2's tokenizer class.
---@param self moonshard.Tokenizer
---@param config table tokenizer_config.json
---@return integer?
local function find_eos(self, config)
  local function id_of(text)
    local ids = self.native:encode(text, false)
    return #ids == 1 and ids[1] or nil
  end
  local named = config.eos_token or read_side_file(self.folder, "special_tokens_map.json").eos_token
  if type(named) == "table" then named = named.content end
  if type(named) == "string" then return id_of(named) end
  local id = read_side_file(self.folder, "config.json").eos_token_id
  if type(id) == "table" then id = id[1] end
  return math.type(id) == "integer" and id >= 0 and id < self.size and id or id_of "<|endoftext|>"
end

--- Opens a `tokenizer.json`, a folder that holds one, or `hf://owner/name`. Other kinds of tokenizer than byte-level
--- BPE are refused by name. Local.
---@param path string
---@return moonshard.Tokenizer
function tokenizer.open(path)
  check.value("the tokenizer's path", path, "string")
  if path:find "^hf://" then path = require("moonshard.hub").fetch(path, "tokenizer") end
  local is_folder = native.file.stat(path) == "folder"
  local file = is_folder and path .. "/tokenizer.json" or path
  if not native.file.stat(file) then
    check.refuse("cannot open a tokenizer: there is no %s. Name a folder or hub model that has a tokenizer.json; "
      .. "transformers writes one with AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER).", file)
  end
  local self = setmetatable({ folder = file:match "^(.*)/" or "." }, Tokenizer)
  self.native, self.size, self.fingerprint, self.leading = native.tokenizer.open(file)
  local config, template = read_side_file(self.folder, "tokenizer_config.json"), self.folder .. "/chat_template.jinja"
  self.eos = find_eos(self, config)
  self.chat_template = native.file.stat(template) == "file" and native.file.read(template)
    or config.chat_template and (type(config.chat_template) == "string" and config.chat_template
      or native.json.encode(config.chat_template))
  return self
end

return tokenizer
