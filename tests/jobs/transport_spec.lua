local harness = require "support.harness"
local jobs = require "support.jobs"

local RECIPE = [[
local ms = require "moonshard"
local args = ms.args { { "samples", type = "string" }, { "out", type = "string" }, { "replicate", default = 1 } }
local mesh, source = ms.mesh { replicate = args.replicate, shard = -1 }, ms.open(args.samples .. "/llama")
local model = ms.model(ms.models.from(source), { mesh = mesh, precision = "bf16" })
local optimizer = ms.optim.adamw(model, { clip = 1 })
local data = ms.data(args.samples .. "/tokens.npy", { seq = 16, batch = 10, micro_batch = 2 })
local run = ms.run { dir = args.out, model = model, optimizer = optimizer, data = data }
model:load(source)
for _ = 1, 3 do
  model:backward(data:next())
  optimizer:step()
end
ms.print("digest " .. run:digest())
]]

describe("ranks that share a device give the one-rank digest", function()
  local function words(...)
    return { jobs.recipe(RECIPE), "--samples", harness.samples, "--out", harness.scratch(), ... }
  end
  local digest = assert(jobs.succeed(words()):match "digest %x+")

  it("through staging in host memory", function()
    local env = { MOONSHARD_TRANSPORT = "staged" }
    harness.contains(jobs.succeed { ranks = 3, env = env, words() }, "transport staged", digest)
    harness.contains(jobs.succeed { ranks = 4, env = env, words("--replicate", 2) }, digest)
  end)

  it("through NCCL", function()
    if harness.device ~= "cuda" then return pending "NCCL needs a GPU" end
    -- NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    local as_hosts = { "sh", "-c", 'NCCL_HOSTID=host$OMPI_COMM_WORLD_RANK exec "$@"', "sh" }
    local env = { MOONSHARD_TRANSPORT = "nccl", NCCL_SOCKET_IFNAME = "lo", NCCL_IB_DISABLE = "1" }
    harness.contains(jobs.succeed { ranks = 3, env = env, mpirun = as_hosts, words() }, "transport nccl", digest)
    harness.contains(jobs.succeed { ranks = 4, env = env, mpirun = as_hosts, words("--replicate", 2) }, digest)
  end)
end)
