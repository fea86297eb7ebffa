--- A run's folder: its lock, its checkpoints and their pruning. All local; only a run's first rank calls these.
local check = require "moonshard.check"
local file = require("moonshard.native").file
local formats = require "moonshard.formats"
local paths = require "moonshard.store.paths"
local publish = require "moonshard.store.publish"
local replace = require "moonshard.store.replace"
local store = require("moonshard.native").store

local folder = {}

---@param step integer
---@return string
function folder.step_name(step) return ("step-%08d"):format(step) end

--- The untagged checkpoints, newest first.
---@param dir string
---@return { path: string, step: integer }[]
function folder.steps(dir)
  local found = {}
  for _, name in ipairs(file.stat(dir) == "folder" and file.list(dir) or {}) do
    local step = math.tointeger(tonumber(name:match "^step%-(%d+)$" or ""))
    if step and name == folder.step_name(step) then found[#found + 1] = { path = dir .. "/" .. name, step = step } end
  end
  table.sort(found, function(a, b) return a.step > b.step end)
  return found
end

--- The path of the newest untagged checkpoint.
---@param dir string
---@return string?
function folder.newest(dir)
  local newest = folder.steps(dir)[1]
  return newest and newest.path
end

--- The untagged checkpoint before one, in the same folder.
---@param path string
---@return string?
function folder.before(path)
  local dir, name = paths.split(path)
  for _, checkpoint in ipairs(folder.steps(dir)) do
    if checkpoint.step < (tonumber(name:match "^step%-(%d+)$" or "") or 0) then return checkpoint.path end
  end
  return nil
end

--- A caught refusal without the recipe's line.
---@param problem any
---@return string
function folder.reason(problem) return tostring(problem):match "^[^:]*:%d+: (.*)" or tostring(problem) end

--- Whether an error says that stored bytes are wrong, and not that they could not be reached.
---@param problem any
---@return boolean
function folder.is_damage(problem) return tostring(problem):find(" is damaged: ", 1, true) ~= nil end

--- The index of a native checkpoint, or nil and why not.
---@param path string
---@return moonshard.SourceFields?
---@return string?
function folder.describe(path)
  local done, fields = pcall(formats.get("native").open, path, file.stat(path))
  store.close_files()
  if done then return fields end
  return nil, folder.reason(fields)
end

--- What a resume tries in turn: the untagged checkpoints, or if there are none, the tagged ones; newest first.
---@param dir string
---@return string[]
function folder.candidates(dir)
  local found, list = folder.steps(dir), {}
  for _, name in ipairs(#found == 0 and file.list(dir) or {}) do
    local path = dir .. "/" .. name
    local kind = folder.is_tag(name) and file.stat(path)
    if kind and formats.get("native").detect(path, kind, kind == "file" and file.read(path, 0, 64) or "") then
      local fields = folder.describe(path)
      if not fields or fields.run then
        found[#found + 1] = { path = path, step = fields and fields.step or math.maxinteger }
      end
    end
  end
  table.sort(found, function(a, b) return a.step > b.step or a.step == b.step and a.path < b.path end)
  for i, checkpoint in ipairs(found) do
    list[i] = checkpoint.path
  end
  return list
end

---@param name string
---@return boolean
function folder.is_tag(name)
  return not (
    name == ""
    or name:find "[/%c]"
    or name:find "^%."
    or name:find "^step%-%d"
    or name:find "%.damaged[-%d]*$"
  )
end

--- Renames a checkpoint so that no resume or pruning sees it.
---@param path string
---@param reason "damaged"|"superseded"
---@return string
function folder.set_aside(path, reason)
  local aside = paths.unused(path .. "." .. reason)
  file.rename(path, aside)
  return aside
end

--- Makes and locks the folder, and removes what a crash left in it.
---@param dir string
---@return any lock
function folder.open(dir)
  if formats.get("native").detect(dir, "folder", "") then
    check.refuse("cannot use %s as a run's folder: it is a checkpoint.\n  Choose another folder.", dir)
  end
  file.make_folders(dir)
  local lock = file.lock(dir .. "/.lock")
  if not lock then
    return check.refuse(
      "cannot use %s: another run has it.\n  Wait for that one to end, or choose another folder.",
      dir
    )
  end
  local _ <close> = publish.on_failure(function() lock:close() end)
  for _, name in ipairs(file.list(dir)) do
    local target = name:match "^%.(.+)%.partial$"
    if target and file.stat(dir .. "/" .. name) == "folder" then publish.clean(dir .. "/" .. target) end
    if name:find "^%.step%-%d+%.pruned$" or name:find "^%.probe%-%x+$" then file.remove(dir .. "/" .. name) end
  end
  return lock
end

--- Removes this run's untagged checkpoints before `step`, but for the newest `keep` - 1 of them. One is renamed first,
--- so that a crash leaves no half of it in sight. One in which the user has put something stays.
---@param dir string
---@param owners table<string, string> the run of each checkpoint that has been looked at, which this adds to
---@param id string
---@param step integer
---@param keep integer
---@return string[] notes on those that stay
function folder.prune(dir, owners, id, step, keep)
  local kept, notes = 1, {}
  for _, checkpoint in ipairs(folder.steps(dir)) do
    local path = checkpoint.path
    if checkpoint.step < step and not owners[path] then
      local fields = folder.describe(path)
      owners[path] = fields and fields.step == checkpoint.step and fields.run and fields.run.id or nil
    end
    if checkpoint.step < step and owners[path] == id then
      kept = kept + 1
      local foreign = kept > keep and replace.foreign(path)
      if foreign then
        notes[#notes + 1], owners[path] = ("%s is not pruned, as it holds %s"):format(path, foreign), "the user"
      elseif kept > keep then
        local doomed = ("%s/.%s.pruned"):format(paths.split(path))
        file.remove(doomed)
        file.rename(path, doomed)
        file.remove(doomed)
        owners[path] = nil
      end
    end
  end
  return notes
end

return folder
