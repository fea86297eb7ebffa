-- Data in whole jobs: one rank tokenizes for its host, in bounded memory.
local files = require "support.data_files"
local harness = require "support.harness"
local jobs = require "support.jobs"

local RECIPE = [[
  local ms = require "moonshard"
  local data = ms.data(arg[1], { tokenizer = arg[2], seq = 8, batch = 5 })
  local rows = {}
  for index, micro_batch in ipairs(data:next()) do rows[index] = micro_batch.tokens:totable() end
  io.write(("batch %s %s\n"):format(data:settings().fingerprint, ms.json.encode(rows)))
]]

local PEAK_RECIPE = [[
  require("moonshard.tokenizer").open(arg[2]).native:tokenize_file(arg[1], arg[1] .. ".npy", 1 << 16)
  local status <close> = assert(io.open "/proc/self/status")
  print("peak " .. status:read("a"):match "VmHWM:%s*(%d+)")
]]

local function count(text, pattern) return select(2, text:gsub(pattern, "")) end

describe("text data", function()
  local recipe, line = jobs.recipe(RECIPE), harness.read(harness.root .. "/examples/ferry.txt"):gsub("\n", " ")

  it("is tokenized once for all ranks, which get the batch of a lone process on any thread count", function()
    local path = files.write("a.txt", line:rep(800))
    local cache = { MOONSHARD_CACHE = harness.scratch(), OMP_NUM_THREADS = 1 }
    local alone = jobs.succeed { recipe, path, files.tokenizer_folder, env = { OMP_NUM_THREADS = 3 } }
    local together = jobs.succeed { recipe, path, files.tokenizer_folder, ranks = 3, env = cache }
    assert.equal(1, count(together, "Tokenized"))
    assert.equal(3, count(together, (alone:match "batch %x+ [^\n]+":gsub("%p", "%%%0"))))
    assert.equal(0, count(jobs.succeed { recipe, path, files.tokenizer_folder, env = cache }, "Tokenized"))
  end)

  it("takes little more memory for one line that is ten times as long", function()
    local function peak_bytes(copies)
      local env = { OMP_NUM_THREADS = 1, ASAN_OPTIONS = "quarantine_size_mb=1" }
      local path, tokenize = files.write("a.txt", line:rep(copies)), jobs.recipe(PEAK_RECIPE)
      return 1024 * tonumber(jobs.succeed { tokenize, path, files.tokenizer_folder, env = env }:match "peak (%d+)")
    end
    assert.is_true(peak_bytes(2500) - peak_bytes(250) < #line * 2250 / 4)
  end)

  it("says what to set when the cache cannot be written", function()
    local env = { MOONSHARD_CACHE = files.write("a-file", "") }
    jobs.fail({ recipe, files.write("a.txt", line), files.tokenizer_folder, env = env }, "Set MOONSHARD_CACHE")
  end)
end)
