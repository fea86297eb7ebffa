-- The recipe that runs busted inside the host. tests/run starts it.
local tests = assert(os.getenv "MOONSHARD_TESTS", "start specs with tests/run")
package.path = tests .. "/?.lua;" .. package.path
local ms = require "moonshard"

-- busted ends the process itself, and the ranks must end together.
os.exit = function(code) ms.exit(code) end -- luacheck: ignore 122

table.move({ "--seed=1", "--no-auto-insulate", "--output=support.report" }, 1, 3, #arg + 1, arg)
-- After a failure, one rank's collective calls no longer match the others'.
if ms.world_size > 1 then table.insert(arg, 1, "--no-keep-going") end
require "busted.runner" { standalone = false }

local report = require("support.harness").report
if report.successesCount == 0 then ms.exit(report.pendingsCount > 0 and 77 or 1) end
