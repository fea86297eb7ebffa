--- Files that are made once and kept, by whichever process comes first. All local.
local check = require "moonshard.check"
local native = require "moonshard.native"

local cache = {}

--- Raised when the same input would give other tokens.
local FORMAT = 1
--- Larger files are hashed once, and known afterwards by their size, time and start.
local ALWAYS_HASHED_BYTES = 64 << 20

--- An environment variable, unless it is empty.
---@param name string
---@return string?
function cache.variable(name)
  local value = os.getenv(name)
  return value ~= "" and value or nil
end

--- The user's folder for caches.
---@param instead string the variable to suggest if there is none
---@return string
function cache.home(instead)
  local home = cache.variable "HOME"
  return cache.variable "XDG_CACHE_HOME" or home and home .. "/.cache"
    or check.refuse("there is no folder for caches, as HOME is not set. Set %s.", instead)
end

--- Waits for the lock at a path, and returns it. If its holder stalls, that is the process to blame.
---@param path string
---@return any lock
function cache.lock(path)
  native.file.make_folders(path:match "^(.*)/")
  local patience = native.host.clock() + 30
  while true do
    local lock = native.file.lock(path, false)
    if lock then return lock end
    if native.host.clock() > patience then
      io.stderr:write(("Waiting for the process that holds %s\n"):format(path))
      patience = math.huge
    end
    native.data.progress()
    native.host.sleep(0.02)
  end
end

--- The folder that `make` fills for these keys. It is whole or absent.
---@param keys (string|integer)[]
---@param make fun(folder: string)
---@return string
function cache.folder(keys, make)
  local root = cache.variable "MOONSHARD_CACHE" or cache.home "MOONSHARD_CACHE" .. "/moonshard"
  local path = ("%s/tokens/%s"):format(root, native.host.hash(FORMAT .. "\0" .. table.concat(keys, "\0")))
  if native.file.stat(path) then return path end
  local locked, lock = pcall(cache.lock, path .. ".lock")
  if not locked then
    check.refuse("tokens are kept in %s, which failed: %s\n  Set MOONSHARD_CACHE to a folder that you can write.", root,
      lock)
  end
  local _ <close> = lock
  if native.file.stat(path) then return path end

  local aside = path .. ".partial"
  local _ <close> = setmetatable({}, { __close = function() pcall(native.file.remove, aside) end })
  native.file.remove(aside)
  native.file.make_folders(aside)
  make(aside)
  native.file.rename(aside, path)
  return path
end

--- A hash of a file's bytes.
---@param path string
---@return string
function cache.content_hash(path)
  local _, size, modified = native.file.stat(path)
  if size <= ALWAYS_HASHED_BYTES then return native.data.hash(path) end
  local folder = cache.folder({ "hash", size, modified, native.data.hash(path, 1 << 20) }, function(aside)
    native.file.replace(aside .. "/hash", native.data.hash(path))
  end)
  return native.file.read(folder .. "/hash")
end

return cache
