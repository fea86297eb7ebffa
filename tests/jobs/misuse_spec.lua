-- timeout: 600
-- Misusing a Lua call is an error, never a crash. tests/support/misuse.lua makes the calls.
local harness = require "support.harness"
local jobs = require "support.jobs"

describe("bad arguments never crash", function()
  for _, part in ipairs { "functions", "methods", "ops", "callbacks" } do
    it(part, function()
      local code, output = jobs.run {
        harness.root .. "/tests/support/misuse.lua", harness.root, part, cwd = harness.scratch(), timeout = 500,
        env = { MOONSHARD_DEVICE_LIMIT_MB = 64, OMP_NUM_THREADS = 1, ASAN_OPTIONS = "allocator_may_return_null=1" },
      }
      assert(code == 0, ("exit %d after\n%s"):format(code, output:sub(-6000):gsub("^.*\n([^\n]* with [^\n]*\n)", "%1")))
      assert.is_nil(output:match "went through: [^\n]*")
      local summary, errors = output:match "\n(%d+ tries, (%d+) errors)"
      assert.is_true(tonumber(errors) > 0)
      io.stderr:write(summary, "\n")
    end)
  end
end)
