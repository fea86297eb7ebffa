-- Small runs, and ways to look at and spoil what they store: `local stored = require "support.stored"`.
local harness = require "support.harness"
local ms = require "moonshard"
local native = require "moonshard.native"

local stored = { world = require("moonshard.mesh").world() }

-- Does something to files on rank 0, while the others wait.
function stored.once(work, ...)
  stored.world:barrier()
  return stored.world:on_first(work, ...)
end

-- A folder's names in one string, less the files that only show a run's progress.
function stored.listing(dir)
  return stored.once(function()
    local kept = {}
    for _, name in ipairs(native.file.list(dir)) do
      if name ~= "timeline.jsonl" and name ~= "tensorboard" and name ~= ".lock" then kept[#kept + 1] = name end
    end
    return table.concat(kept, " ")
  end)
end

-- Flips a bit of the byte at an offset from 0.
function stored.flip(path, offset)
  stored.once(function()
    local bytes = harness.read(path)
    harness.write(path, bytes:sub(1, offset) .. string.char(bytes:byte(offset + 1) ~ 4) .. bytes:sub(offset + 2))
  end)
end

function stored.truncate(path, size) stored.once(native.file.write_at, path, size, "") end

-- A tensor of seeded noise.
function stored.noise(shape, seed, dtype)
  local count, parts = 1, {}
  for _, size in ipairs(shape) do
    count = count * size
  end
  for i = 1, count do
    parts[i] = string.pack("<f", (native.host.random_bits(seed, i) % 2001 - 1000) / 1024)
  end
  local tensor = native.tensor.from_bytes(table.concat(parts), "fp32", shape)
  return dtype and native.reader.of_tensor(tensor):tensor(dtype) or tensor
end

-- A source's tensors of one kind (weights unless told), as a table by name.
function stored.tensors(source, slot)
  local tensors = {}
  for _, tensor in ipairs(source:tensors()) do
    if tensor.slot == slot then tensors[tensor.name] = source:get(tensor.name, slot) end
  end
  return tensors
end

-- Fails unless two sources hold the same tensors, bit for bit.
function stored.assert_equal(a, b)
  local expected = a:tensors()
  assert(#expected > 0 and #expected == #b:tensors(), "the sources hold different numbers of tensors")
  for _, tensor in ipairs(expected) do
    local x, y = a:get(tensor.name, tensor.slot), b:get(tensor.name, tensor.slot)
    assert(tostring(x) == tostring(y) and x:bytes() == y:bytes(), tensor.name .. " differs")
  end
end

local mesh

function stored.mesh()
  mesh = mesh or ms.mesh { shard = -1 }
  return mesh
end

local SMALL = {
  params = { { "a", shape = { 5, 3 }, init = { std = 1 } }, { "b", shape = { 2 }, init = 0.5 } },
  loss = function(p) return ms.ops.add(ms.ops.sum(ms.ops.mul(p.a, p.a)), ms.ops.sum(ms.ops.mul(p.b, p.b))) end,
}

-- A run of two small parameters with AdamW, initialised. `options` go to ms.run.
function stored.small(dir, options)
  local model = ms.model(SMALL, { mesh = stored.mesh(), precision = "fp32" })
  local all = { dir = dir, model = model, optimizer = ms.optim.adamw(model, { lr = 0.1 }) }
  for name, value in pairs(options or {}) do
    all[name] = value
  end
  model:init()
  return ms.run(all)
end

-- A run of a sample model (llama unless `sample` is given), loaded. The other options are tables that go to ms.model,
-- ms.optim.adamw, ms.data and ms.run: `model`, `optimizer`, `data` and `run`.
function stored.sample(dir, options)
  options = options or {}
  local function merged(defaults, given)
    for name, value in pairs(given or {}) do
      defaults[name] = value
    end
    return defaults
  end
  local source = ms.open(harness.samples .. "/" .. (options.sample or "llama"))
  local model = ms.model(ms.models.from(source), merged({ mesh = stored.mesh(), precision = "fp32" }, options.model))
  local optimizer = ms.optim.adamw(model, merged({ lr = 1e-3 }, options.optimizer))
  local data = ms.data(harness.samples .. "/tokens.npy", merged({ seq = 16, batch = 4, micro_batch = 2 }, options.data))
  model:load(source)
  return ms.run(merged({ dir = dir, model = model, optimizer = optimizer, data = data }, options.run))
end

-- Trains and logs up to an update. Returns the digest.
function stored.train(run, last)
  while run.step < last do
    local loss = run.model:backward(run.data and run.data:next() or { {} })
    run:log({ loss = loss }, run.optimizer:step())
  end
  return run:digest()
end

return stored
