-- ranks: 4
-- timeout: 900
local ms = require "moonshard"
local harness = require "support.harness"

local function resident_bytes(field)
  return 1024 * tonumber(harness.read("/proc/self/status"):match(field .. ":%s*(%d+)"))
end

describe("GPT-2 of 124 million parameters on 4 ranks", function()
  it("is never whole on a rank, and takes no more memory from step to step with the collector stopped", function()
    local mesh = ms.mesh { shard = 4 }
    local model <close> = ms.model(ms.models.from { model_type = "gpt2" }, { mesh = mesh, precision = "fp32" })
    local optimizer = ms.optim.adamw(model, { clip = 1 })
    local data = ms.data(harness.samples .. "/tokens.npy", { seq = 4, batch = 4, micro_batch = 1 })
    local weight_bytes, held = 4 * 124439808, {}
    model:init()
    collectgarbage "stop"
    finally(function() collectgarbage "restart" end)
    for step = 1, 4 do
      model:backward(data:next())
      optimizer:step()
      held[step] = { pool = mesh:memory().device, resident = resident_bytes "VmRSS" }
    end
    local pool = held[4].pool
    assert.near(weight_bytes / 4, pool.live.weights, weight_bytes / 1000)
    assert.near(weight_bytes / 2, pool.live.slots, weight_bytes / 1000)
    assert.is_true(pool.peak.gathered < weight_bytes / 2)
    -- The whole state is four times the weights. Beside its quarter, a rank has the tied embedding three times
    -- (gathered, its gradient, and the parts that it receives) and a few blocks in flight.
    local embedding_bytes, block_bytes = 4 * (50304 + 1024) * 768, 4 * 7087872
    assert.is_true(pool.reserved < weight_bytes + 3 * embedding_bytes + 6 * block_bytes)
    assert.same(held[2].pool, pool)
    if harness.device == "cpu" and not harness.read("/proc/self/maps"):find "libasan" then
      assert.is_true(resident_bytes "VmHWM" < 2.5 * weight_bytes)
      assert.near(held[2].resident, held[4].resident, 4 * 2 ^ 20)
    end
  end)
end)
