-- How long saves, async stalls and verified loads take, for a model's weights and both AdamW moments.
local ms = require "moonshard"
local native = require "moonshard.native"

local args = ms.args {
  about = "Time checkpoints of random state, and print medians as JSON. Saves are synced; loads read a warm cache.",
  { "out", type = "string", required = true, help = "a scratch folder on the disk to be measured" },
  { "layers", default = 12, help = "of a GPT-2; 12 gives 1.49 GB of state" },
  { "runs", default = 3, help = "of each measurement" },
  { "load_only", default = false, help = "load what an earlier call left in --out, on these ranks" },
}

local mesh = ms.mesh { shard = -1 }
local config =
  { model_type = "gpt2", n_layer = args.layers, n_embd = 768, n_head = 12, n_positions = 1024, vocab_size = 50257 }
local model = ms.model(ms.models.from(config), { mesh = mesh })
local optimizer = ms.optim.adamw(model, {})
local run <close> = ms.run { dir = args.out, model = model, optimizer = optimizer }
local figures = { ranks = mesh.size }

-- Records the median of the slowest rank's time, and of its processor time, which a busy machine disturbs less.
local function measure(name, work, after)
  local wall, processor = {}, {}
  for i = 1, args.runs do
    mesh:barrier()
    local started, used = native.host.clock(), os.clock()
    work(name .. "-" .. i)
    wall[i], processor[i] = table.unpack(mesh:all_reduce({ native.host.clock() - started, os.clock() - used }, "max"))
    if after then after(name .. "-" .. i) end
  end
  table.sort(wall)
  table.sort(processor)
  figures[name .. "_s"], figures[name .. "_cpu_s"] = wall[math.ceil(args.runs / 2)], processor[math.ceil(args.runs / 2)]
end

local function stored_bytes(path)
  local total = 0
  for _, name in ipairs(native.file.list(path)) do
    total = total + select(2, native.file.stat(path .. "/" .. name))
  end
  return total
end

local function remove(tag)
  run:wait()
  if mesh.first then
    figures[tag:match "%a+" .. "_bytes"] = stored_bytes(args.out .. "/" .. tag)
    native.file.remove(args.out .. "/" .. tag)
  end
end

if not args.load_only then
  model:init()
  local tokens, targets = {}, {}
  for i = 1, 16 do
    tokens[i], targets[i] = i * 3001 % 50257, i * 7919 % 50257
  end
  model:backward { { tokens = ms.tensor({ tokens }, "int32"), targets = ms.tensor({ targets }, "int32") } }
  optimizer:step()
  measure("save", function(tag) run:save { tag = tag } end, remove)
  measure("stall", function(tag) run:save { tag = tag, async = true } end, remove)
  measure("compressed", function(tag) run:save { tag = tag, compress = true } end, remove)
  run:save { tag = "kept" }
end
local function restore() run:restore(ms.open(args.out .. "/kept")) end
restore()
measure("load", restore)
ms.print(ms.json.encode(figures))
