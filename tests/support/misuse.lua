-- The recipe of tests/jobs/misuse_spec.lua. It starts from a valid use of each public call, and puts bad values in
-- place
-- of each argument and of each field in them. It prints each try first, so after a crash the last line is the cause.
local check = require "moonshard.check"
local ms = require "moonshard"

local root, part = ...
local samples, tiny = root .. "/tests/fixtures/samples", root .. "/examples/tiny-model"
local ops, mesh = ms.ops, ms.mesh {}
local function ids(list) return ms.tensor(list, "int32") end
local function nothing() end

local function definition()
  return {
    params = {
      { "w", shape = { 6, 4 }, init = { mean = 0, std = 1 }, split = { dim = 1, parts = 1, multiple = 1 } },
      { "v", shape = { 4 }, init = 1, unit = "u", frozen = false }, { "t", tie = "w" },
      { "b", shape = { 6 }, init = 0 }, { "g", shape = { 4 }, init = 1 },
    },
    loss = function(p, micro)
      return ops.cross_entropy(ops.linear(ops.embedding(p.w, micro.tokens), p.t), micro.targets)
    end,
    forward = function(p, micro) return ops.linear(ops.embedding(p.w, micro.tokens), p.t) end,
    vocabulary = 6, max_length = 8,
  }
end
local function batch() return { { tokens = ids { { 1, 2 } }, targets = ids { { 2, 3 } } } } end
local function model(options)
  local made = ms.model(definition(), options or { mesh = mesh })
  made:init()
  return made
end
local function optimizer()
  local made = ms.optim.adamw(model())
  made.model:backward(batch())
  return made
end
local folders = 0
local function path()
  folders = folders + 1
  return "./" .. folders
end
local function data() return ms.data(samples .. "/tokens.npy", { seq = 4, batch = 2 }) end
local function run()
  local made = optimizer()
  made:step()
  return ms.run { dir = path(), model = made.model, optimizer = made, data = data() }
end

local closed_run, closed_model, stale = run(), model(), nil
local source, gpt2 = ms.open(closed_run:save()), ms.open(samples .. "/gpt2")
local tokenizer = ms.open(tiny):tokenizer()
closed_model:loss(batch(), { loss = function(p) stale = p.w return ops.sum(p.w) end })
closed_model:close()
closed_run:close()
local ring = {}
ring[1], ring.self = ring, ring

local NIL, THREAD = {}, coroutine.create(nothing)
local BAD = {
  { "nil", NIL }, { "true", true }, { "0", 0 }, { "-1", -1 }, { "3", 3 }, { "0.5", 0.5 }, { "NaN", 0 / 0 },
  { "2^40 + 1", (1 << 40) + 1 }, { "the largest integer", math.maxinteger }, { "a string", "a\0\xff%s" },
  { "an empty table", {} }, { "a table in itself", ring }, { "a function", nothing }, { "a thread", THREAD },
  { "a file", io.stdout }, { "a scalar", ms.tensor(1) }, { "an empty tensor", ms.tensor {} },
  { "negative ids", ids { { -7, 1 } } }, { "a closed model", closed_model }, { "a closed run", closed_run },
  { "a stale value", stale },
}

local CALLS = {
  ["ms.args"] = function()
    return { about = "", { "n", default = 1, choices = { 1 } }, { "m", type = "count" } }, { "--m", "1" }
  end,
  ["ms.average"] = function() return { source:select { kind = "weight" } }, { 1 } end,
  ["ms.data"] = function()
    return samples .. "/tokens.npy", { seq = 4, batch = 2, micro_batch = 1, shuffle = true, seed = 1 }
  end,
  ["ms.json.decode"] = function() return "[1]" end,
  ["ms.json.encode"] = function() return { a = { 1 } }, { indent = 1 } end,
  ["ms.lr.warmup_cosine"] = function() return { peak = 1, warmup = 1, steps = 4, floor = 0 } end,
  ["ms.mesh"] = function() return { shard = 1, tensor = 1, ranks = { 0 }, device = "auto", timeout = 9 } end,
  ["ms.model"] = function() return definition(), { mesh = mesh, precision = "bf16", recompute = true, seed = 1 } end,
  ["ms.models.from"] = function()
    return { model_type = "gpt2", n_embd = 4, n_head = 2, n_layer = 1, n_positions = 4, vocab_size = 6 },
      { dropout = 0 }
  end,
  ["ms.models.lora"] = function() return ms.models.from(gpt2), { rank = 2, alpha = 1, targets = { "*.c_fc.*" } } end,
  ["ms.open"] = function() return samples .. "/gpt2", { config = tiny, tokenizer = tiny } end,
  ["ms.optim.adamw"] = function()
    return model(), { lr = 1, betas = { 0.5, 0.5 }, clip = 1, groups = { { match = "w", eps = 1 } }, stay = "host" }
  end,
  ["ms.optim.sgd"] = function() return model(), { lr = 1, momentum = 0.5 } end,
  ["ms.random"] = function() return 1, "key" end,
  ["ms.refit"] = function() return model(), model { mesh = mesh, inference = true } end,
  ["ms.run"] = function() return { dir = path(), model = model(), data = data(), keep = 1, time_limit = 1 } end,
  ["ms.tensor"] = function() return { { 1, 2 } }, "int32" end,
  ["ms.write"] = function() return source, path(), { format = "native" } end,
  ["mesh:all_reduce"] = function() return { 1, ms.tensor { 1 } }, "sum" end,
  ["mesh:broadcast"] = function() return { 1 }, 0 end,
  ["model:backward"] = function() return batch(), { loss = definition().loss } end,
  ["model:export"] = function() return path(), { dtype = "bf16", shard_bytes = 64 } end,
  ["model:generate"] = function()
    return { { 1 } }, { n = 1, max_tokens = 2, temperature = 1, top_p = 1, stop = 0, batch = 1 }
  end,
  ["model:get"] = function() return "w" end,
  ["model:load"] = function() return { g = ms.tensor { 1, 2, 3, 4 } }, { only = "g", missing = "init" } end,
  ["model:offload"] = function() return "disk", { dir = ".", stay = true } end,
  ["optimizer:get"] = function() return "w", "exp_avg" end,
  ["optimizer:load"] = function() return source, { missing = "reset" } end,
  ["optimizer:offload"] = function() return "host", { stay = true } end,
  ["run:log"] = function() return { loss = 1 } end,
  ["run:restore"] = function() return source, { step = 1, position = 0, allow = { "lr" } } end,
  ["run:save"] = function() return { async = true, tag = "best" } end,
  ["source:cast"] = function() return "bf16", { match = "w" } end,
  ["source:get"] = function() return "w", "exp_avg" end,
  ["source:select"] = function() return { kind = "weight", match = { "w" } } end,
  ["tokenizer:decode"] = function() return { 5, 6 } end,
  ["tokenizer:encode"] = function() return "text" end,
}

-- These are given the parameters, and a value [1, 2, 4].
local OPS = {
  linear = function(p, x) return x, { p.w }, { p.b }, { transposed = false } end,
  embedding = function(p) return p.w, ids { { 1, 2 } } end,
  positions = function() return ids { { 1, 2 } } end,
  layer_norm = function(p, x) return x, p.g, ms.tensor { 0, 0, 0, 0 }, 1e-5 end,
  rms_norm = function(p, x) return x, p.g, 1e-5 end,
  rope = function(_, x) return x, ids { { 0, 1 } }, { 1 }, { heads = 2 } end,
  attention = function(_, x) return x, x, x, { heads = 2, kv_heads = 2, scale = 1, causal = true, dropout = 0.1 } end,
  concat = function(_, x) return { x, x } end,
  gelu = function(_, x) return x, "erf" end,
  scale = function(_, x) return x, 2 end,
  clamp = function(_, x) return x, 0, 1 end,
  dropout = function(_, x) return x, 0.5 end,
  cross_entropy = function(p, x) return ops.linear(x, p.w), ids { { 1, 2 } } end,
  token_logprobs = function(_, x) return x, ids { { 1, 2 } } end,
  unit = function(_, x) return "u", function() return x end end,
}

-- The key paths to a list's entries, and to the fields of its plain tables.
local function places(value, prefix, found)
  for _, key in ipairs(check.sorted_keys(value)) do
    local place = table.move(prefix, 1, #prefix, 1, {})
    place[#place + 1], found[#found + 1] = key, place
    local inner = value[key]
    if type(inner) == "table" and not getmetatable(inner) and not inner.config then places(inner, place, found) end
  end
  return found
end

local function spoil(arguments, place, value)
  local holder = arguments
  for i = 1, #place - 1 do holder = holder[place[i]] end
  if value == NIL then value = nil end
  holder[place[#place]] = value
  return table.unpack(arguments, 1, 5)
end

local tries, errors = 0, 0

-- A huge count may be a fair request that takes for ever, so each try has a budget of instructions.
local function attempt(label, work)
  print(label)
  debug.sethook(function() error "too long" end, "", 300000)
  local done, problem = pcall(work)
  debug.sethook()
  tries, errors = tries + 1, errors + (done and 0 or 1)
  return done, problem
end

-- `with(change)` makes the call on valid arguments, after they have passed through `change`.
local function sweep(name, with, valid)
  local found = { { 1 }, { 2 } }
  local done, problem = attempt(name, function()
    with(function(arguments)
      if valid then found = places(arguments, {}, {}) end
      return table.unpack(arguments)
    end)
  end)
  assert(done or not valid, problem)
  for _, place in ipairs(found) do
    for _, bad in ipairs(BAD) do
      local label = ("%s with %s at %s"):format(name, bad[1], table.concat(place, "."))
      local went = attempt(label, function() with(function(arguments) return spoil(arguments, place, bad[2]) end) end)
      if went and valid and bad[2] == THREAD then print("went through: " .. label) end
    end
  end
end

-- What a call returns is used, since a bad value may only do harm later.
local function use(result)
  local class = type(getmetatable(result)) == "table" and getmetatable(result).__name
  if class == "moonshard.model" then
    result:init()
    result:backward(batch())
  elseif class == "moonshard.optimizer" then
    result.model:backward(batch())
    result:step()
  elseif class == "moonshard.data" then
    result:next()
  elseif class == "moonshard.source" then
    result:get(result:tensors()[1].name, result:tensors()[1].slot)
  elseif class == "moonshard.run" then
    result:close()
  end
end

local function sweep_functions(prefix, module)
  for _, key in ipairs(check.sorted_keys(module)) do
    local name, fn = prefix .. "." .. key, module[key]
    if type(fn) == "table" and not getmetatable(fn) then sweep_functions(name, fn) end
    if type(fn) == "function" and name ~= "ms.exit" and name ~= "ms.print" then
      sweep(name, function(change) use((fn(change { (CALLS[name] or nothing)() }))) end, CALLS[name])
    end
  end
end

-- Whether the comment above a method marks it as being for library code.
local function is_internal(method)
  local info = debug.getinfo(method, "S")
  local text, line, comment = require("moonshard.native").host.files[info.source:sub(2)] or "", 0, ""
  for each in text:gmatch "[^\n]*" do
    line = line + 1
    if line == info.linedefined then break end
    comment = each:find "^%-%-" and comment .. each or ""
  end
  return comment:find "Internal" or comment:find "@package" or comment:find "@private"
end

local function sweep_methods(class, make)
  local methods = getmetatable(make()).__index
  for i = 1, type(methods) == "function" and debug.getinfo(methods, "u").nups or 0 do
    local _, upvalue = debug.getupvalue(getmetatable(make()).__index, i)
    if type(upvalue) == "table" and next(upvalue) and type(methods) == "function" then methods = upvalue end
  end
  for _, key in ipairs(type(methods) == "table" and check.sorted_keys(methods) or { "totable" }) do
    local name, method = class .. ":" .. key, make()[key]
    if type(method) == "function" and not key:find "^__" and not is_internal(method) then
      sweep(name, function(change)
        local object = make()
        local _ <close> = class == "run" and object or nil
        use((method(change { object, (CALLS[name] or nothing)() })))
      end, CALLS[name])
    end
  end
end

local PARTS = {}

function PARTS.functions() sweep_functions("ms", ms) end

function PARTS.methods()
  sweep_methods("tensor", function() return ids { 1 } end)
  sweep_methods("mesh", function() return mesh end)
  sweep_methods("model", model)
  sweep_methods("closed model", function() return closed_model end)
  sweep_methods("optimizer", optimizer)
  sweep_methods("closed model's optimizer", function()
    local made = optimizer()
    made.model:close()
    return made
  end)
  sweep_methods("source", function() return source end)
  sweep_methods("tokenizer", function() return tokenizer end)
  sweep_methods("data", data)
  sweep_methods("closed run", function() return closed_run end)
  sweep_methods("run", run)
end

function PARTS.ops()
  local trained = model()
  for _, key in ipairs { "unit", table.unpack(check.sorted_keys(ops)) } do
    sweep("ops." .. key, function(change)
      trained:backward(batch(), { loss = function(p, micro)
        local x = ops.embedding(p.w, micro.tokens)
        local result = (ops[key] or ms.unit)(change(OPS[key] and { OPS[key](p, x) } or { x, x }))
        return ops.sum(key == "positions" and ops.embedding(p.w, result) or result)
      end })
    end, OPS[key])
  end
end

-- A recipe's functions run in the middle of our calls, and may pull away what those are using.
function PARTS.callbacks()
  local acts = {
    function(o) o.model:close() end, function(o) o.model:offload "host" end, function(o) o:offload "host" end,
    function(o) o.model:offload("disk", { dir = "." }) end, function(o) o.model:freeze "*" end,
    function(o) o.model:init() end, function(o) o.model:backward(batch()) end, function(o) o:step() end,
    function(o) ms.optim.sgd(o.model) end, function() collectgarbage() end, coroutine.yield,
  }
  local function late(fn, act) return function(...) local result = fn(...); act(); return result end end
  local callers = {
    function(o, act) o.model:backward({ batch()[1], batch()[1] }, { loss = late(definition().loss, act) }) end,
    function(o, act) o.model:loss(batch(), { loss = function(p) ms.unit("u", act); return ops.sum(p.w) end }) end,
    function(o, act)
      o.model.definition.forward = late(definition().forward, act)
      o.model:generate({ { 1, 2 } }, { max_tokens = 3 })
    end,
    function(o, act) o.model:load(source, { only = late(function() return true end, act) }) end,
    function(o, act) o.model:freeze(late(function() return true end, act)) end,
    function(o, act) o.groups[1].lr = late(function() return 1 end, act); o:step() end,
  }
  for i, caller in ipairs(callers) do
    for j, act in ipairs(acts) do
      local made = optimizer()
      local thread = coroutine.create(caller)
      attempt(("caller %d with act %d"):format(i, j),
        function() assert(coroutine.resume(thread, made, function() act(made) end)) end)
      attempt("and closing its model", function() made.model:close(); coroutine.close(thread); collectgarbage() end)
    end
  end
end

local before = model():loss(batch())
PARTS[part]()
assert(model():loss(batch()) == before)
print(("%d tries, %d errors"):format(tries, errors))
