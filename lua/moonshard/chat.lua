--- Chat templates: functions that lay a conversation out as text, and say which parts a model should learn. All local.
local check = require "moonshard.check"

local chat = {}

--- An assistant's message with `weight = 0` is context, and is not learned.
---@alias moonshard.Message { role: string, content: string, weight: number? }

--- Returns a list of parts. A string is context; `{ answer = text }` is learned.
---@alias moonshard.Template fun(messages: moonshard.Message[], tokenizer: moonshard.Tokenizer): table

---@alias moonshard.ChatPart { text: string, answer: boolean }

--- Any other is likely a misspelled "assistant", whose answer would not be learned.
local ROLES = { "system", "developer", "user", "assistant", "tool", "ipython" }

--- What Python's `str.strip`, and so Jinja's `trim`, takes for spaces.
local SPACES = {}
for _, range in ipairs { { 0x09, 0x0d }, { 0x1c, 0x20 }, { 0x85 }, { 0xa0 }, { 0x1680 }, { 0x2000, 0x200a },
  { 0x2028, 0x2029 }, { 0x202f }, { 0x205f }, { 0x3000 } } do
  for code = range[1], range[#range] do SPACES[code] = true end
end

---@param text string
---@return string
local function trim(text)
  local first, last = 1, #text
  while first <= last and SPACES[utf8.codepoint(text, first)] do first = utf8.offset(text, 2, first) end
  while first <= last and SPACES[utf8.codepoint(text, utf8.offset(text, 0, last))] do
    last = utf8.offset(text, 0, last) - 1
  end
  return text:sub(first, last)
end

--- Refuses what the shipped templates would otherwise drop.
---@param messages table
local function check_text_only(messages)
  if messages.tools and next(messages.tools) then
    check.refuse "the record has tools, which need a template of your own"
  end
  for index, message in ipairs(messages) do
    if message.tool_calls and next(message.tool_calls) then
      check.refuse("message %d has tool_calls, which need a template of your own", index)
    end
    check.value("the role of message " .. index, message.role, ROLES)
    check.value("the content of message " .. index, message.content, "string")
    if (message.weight or 1) ~= 1 and message.weight ~= 0 then
      check.refuse("the weight of message %d is %s, and must be 0 or 1", index, check.show(message.weight))
    end
  end
end

---@param message moonshard.Message
---@param text string
---@return string|table
local function spoken(message, text)
  return message.role == "assistant" and message.weight ~= 0 and { answer = text } or text
end

--- ChatML, as SmolLM2 and Qwen use it. An answer includes its `<|im_end|>`. Local.
---@param messages moonshard.Message[]
---@return table parts
function chat.chatml(messages)
  check_text_only(messages)
  local parts = {}
  for _, message in ipairs(messages) do
    parts[#parts + 1] = "<|im_start|>" .. message.role .. "\n"
    parts[#parts + 1] = spoken(message, message.content .. "<|im_end|>")
    parts[#parts + 1] = "\n"
  end
  return parts
end

--- Llama 3's template. An answer includes its `<|eot_id|>`. Local.
---@param messages moonshard.Message[]
---@return table parts
function chat.llama3(messages)
  check_text_only(messages)
  local parts = { "<|begin_of_text|>" } ---@type (string|table)[]
  for _, message in ipairs(messages) do
    parts[#parts + 1] = "<|start_header_id|>" .. message.role .. "<|end_header_id|>\n\n"
    parts[#parts + 1] = spoken(message, trim(message.content) .. "<|eot_id|>")
  end
  return parts
end

--- For base models: the messages' texts with nothing between them, and the end-of-text token after each answer. Local.
---@param messages moonshard.Message[]
---@param tokenizer moonshard.Tokenizer
---@return table parts
function chat.plain(messages, tokenizer)
  check_text_only(messages)
  if not tokenizer.eos then
    check.refuse("the plain template needs a token to end an answer. Give eos_token in %s/tokenizer_config.json.",
      tokenizer.folder)
  end
  local parts = { tokenizer:decode(tokenizer.leading) } ---@type (string|table)[]
  for _, message in ipairs(messages) do
    local ending = message.role == "assistant" and tokenizer:decode { tokenizer.eos } or ""
    parts[#parts + 1] = spoken(message, message.content .. ending)
  end
  return parts
end

--- A template that gives a conversation without a system message this one. Local.
---@param template moonshard.Template
---@param text string
---@return moonshard.Template
function chat.with_system(template, text)
  check.value("ms.chat.with_system: the template", template, "function")
  check.value("ms.chat.with_system: the text", text, "string")
  return function(messages, tokenizer)
    if messages[1] and messages[1].role == "system" then return template(messages, tokenizer) end
    local extended = { { role = "system", content = text }, tools = rawget(messages, "tools") }
    return template(table.move(messages, 1, #messages, 2, extended), tokenizer)
  end
end

--- The shipped template that a tokenizer's Jinja source describes, and the system message that it has by default.
---@param tokenizer moonshard.Tokenizer
---@return string name
---@return string? system
local function recognize(tokenizer)
  local source = tokenizer.chat_template
  if not source then return "plain" end
  local function has(text) return source:find(text, 1, true) end
  if not (has "<think>" or has "date_string") then
    local system = source:gsub("\\n", "\n"):match "<|im_start|>system\n([^{}+]-)<|im_end|>"
    if has "<|im_start|>" then return "chatml", system end
    if has "<|start_header_id|>" then return "llama3" end
  end
  return check.refuse("the chat template of %s is not one that moonshard ships. Choose chatml, llama3 or plain by name "
    .. "if one is near enough, or write the template as a Lua function.", tokenizer.folder)
end

--- The template called "chatml", "llama3" or "plain"; or for "auto", the one that the tokenizer's files describe, with
--- their default system message. `system` takes the place of that. Also returns the name. Local.
---@param name string
---@param tokenizer moonshard.Tokenizer
---@param system string?
---@return moonshard.Template
---@return string name
function chat.named(name, tokenizer, system)
  check.value("the template", check.value("the template", name, "string"), { "auto", "chatml", "llama3", "plain" })
  check.value("ms.chat.named: the tokenizer", tokenizer, "tokenizer")
  local default
  if name == "auto" then name, default = recognize(tokenizer) end
  system = system or default
  return system and chat.with_system(chat[name], system) or chat[name], name
end

--- Applies a template, and checks what it returns. Local.
---@param template moonshard.Template
---@param messages moonshard.Message[]
---@param tokenizer moonshard.Tokenizer
---@return moonshard.ChatPart[]
function chat.render(template, messages, tokenizer)
  local parts = {}
  for index, part in ipairs(check.value("the template's result", template(messages, tokenizer), "table")) do
    local text = type(part) == "table" and part.answer or part
    if type(text) ~= "string" then
      check.refuse("part %d of the template's result must be a string or { answer = string }", index)
    end
    parts[index] = { text = text, answer = text ~= part }
  end
  return parts
end

--- The text of rendered parts, or of the first `count`. Local.
---@param parts moonshard.ChatPart[]
---@param count integer?
---@return string
function chat.text(parts, count)
  local texts = {}
  for index = 1, count or #parts do texts[index] = parts[index].text end
  return table.concat(texts)
end

--- The ids from which a model goes on to answer a conversation, and the id that ends its answer. Local.
---@param template moonshard.Template
---@param messages moonshard.Message[]
---@param tokenizer moonshard.Tokenizer
---@return integer[] prompt
---@return integer? stop
function chat.prompt(template, messages, tokenizer)
  local answered = table.move(check.value("ms.chat.prompt: the messages", messages, "table"), 1, #messages, 1, {})
  answered[#answered + 1] = { role = "assistant", content = "" }
  local parts = chat.render(template, answered, tokenizer)
  local last = #parts
  while last > 0 and not parts[last].answer do last = last - 1 end
  if last == 0 then check.refuse "the template marks no part as an answer" end
  local ending = tokenizer:encode(parts[last].text, { add_special = false })
  return tokenizer:encode(chat.text(parts, last - 1), { add_special = false }), #ending == 1 and ending[1] or nil
end

return chat
