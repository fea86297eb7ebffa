--- How much compression takes off a checkpoint's state, and its rate by processor time.
local ms = require "moonshard"
local native = require "moonshard.native"

local args =
  ms.args { { "checkpoint", positional = true, required = true }, { "folder", positional = true, required = true } }

---@param source any
---@param compress boolean
---@return integer size_bytes
---@return number seconds
local function write(source, compress)
  local path, size_bytes, began = args.folder .. "/written", 0, os.clock()
  ms.write(source, path, { format = "native", compress = compress })
  local seconds = os.clock() - began
  for _, name in ipairs(native.file.list(path)) do
    size_bytes = size_bytes + select(2, native.file.stat(path .. "/" .. name))
  end
  native.file.remove(path)
  return size_bytes, seconds
end

local state, figures = ms.open(args.checkpoint), {}
ms.write(state:select { kind = "weight" }:cast "bf16", args.folder .. "/bf16", { format = "native" })
for name, source in pairs { ["fp32 state"] = state, ["bf16 weights"] = ms.open(args.folder .. "/bf16") } do
  write(source, false) -- warms the page cache
  local raw_bytes, raw_seconds = write(source, false)
  local size_bytes, seconds = write(source, true)
  figures[name] = { saved = 1 - size_bytes / raw_bytes, mb_per_s = raw_bytes / 1e6 / (seconds - raw_seconds) }
end
ms.print(ms.json.encode(figures))
