-- Simulates a power cut after the fact: reads the journal of native.fault, and undoes what no sync had made safe.
-- A new file that was not synced is emptied, and a new name in a folder that was not synced is removed. Renames that
-- were not synced are kept, or with `undo_renames` taken back. Removals are always kept.
local file = require("moonshard.native").file

local function parent(path) return path:match "(.*)/" end

local function under(path, folder) return (path .. "/"):sub(1, #folder + 1) == folder .. "/" end

-- The set after a rename or a swap.
local function moved(set, from, to, swap)
  local result = {}
  for path in pairs(set) do
    if under(path, from) then
      result[to .. path:sub(#from + 1)] = true
    elseif under(path, to) then
      result[from .. path:sub(#to + 1)] = swap or nil
    else
      result[path] = true
    end
  end
  return result
end

-- Only what is staged counts as new. Files that are only added to, such as metrics.jsonl, are left alone.
return function(journal, undo_renames)
  local unsynced, unlisted, renames = {}, {}, {}
  for line in io.lines(journal) do
    local operation, path, to = line:match "(.-)\t(.-)\t(.*)"
    local staged = path:find(".partial", 1, true)
    if operation == "link" then unlisted[to] = true end
    if staged and (operation == "create" or operation == "make_folder") then unlisted[path] = true end
    if staged and operation == "write" then unsynced[path] = true end
    if operation == "rename" or operation == "swap" then
      unlisted[path] = nil
      unsynced, unlisted =
        moved(unsynced, path, to, operation == "swap"), moved(unlisted, path, to, operation == "swap")
      table.insert(renames, 1, { from = path, to = to, swap = operation == "swap" })
    elseif operation == "sync" then
      unsynced[path] = nil
      for name in pairs(unlisted) do
        unlisted[name] = parent(name) ~= path or nil
      end
      for _, rename in ipairs(renames) do
        rename.safe = rename.safe or parent(rename.to) == path
      end
    end
  end
  for path in pairs(unsynced) do
    if file.stat(path) then file.write_at(path, 0, "") end
  end
  for path in pairs(unlisted) do
    file.remove(path)
  end
  for _, rename in ipairs(undo_renames and renames or {}) do
    if not rename.safe and file.stat(rename.to) then
      file.make_folders(parent(rename.from))
      local undo = rename.swap and file.stat(rename.from) and file.swap or file.move
      undo(rename.to, rename.from)
    end
  end
end
