--- What a checkpoint records of a run's settings, and the refusal to go on with other ones. All local.
local check = require "moonshard.check"
local live = require "moonshard.store.live"
local names = require "moonshard.store.names"
local native = require "moonshard.native"

local settings = {}

local ALLOWED = {
  "amsgrad", "batch", "betas", "clip", "config", "dampening", "data", "dropout", "eps", "from", "lora_alpha", "lr",
  "maximize", "momentum", "nesterov", "seed", "seq", "shuffle", "trainable", "weight_decay",
}
--- The names that `allow` takes.
settings.ALLOWED = ALLOWED
--- The data's settings that have a name of their own in `allow`. All others are "data".
local DATA_NAMES = names.set { "batch", "seq", "shuffle", "seed" }
--- Of these, a config says how the file was made and not what the model computes.
local CONFIG_REMARKS = names.set { "transformers_version", "dtype", "torch_dtype", "_name_or_path", "use_cache" }

--- The optimizer as a source describes one, and the schedule of each group.
---@param optimizer table
---@return moonshard.SavedOptimizer
---@return table[] schedules
---@return number? clip
local function describe_optimizer(optimizer)
  local current, groups, schedules, updates = optimizer:settings(math.max(optimizer.steps, 1)), {}, {}, {}
  for i, group in ipairs(current.groups) do
    groups[i], schedules[i] = {}, group.schedule or false
    for name, value in pairs(group) do
      if name ~= "schedule" then groups[i][name] = value end
    end
  end
  for name, count in pairs(optimizer.updates) do
    updates[name] = count
  end
  local saved = {
    algorithm = optimizer.algorithm,
    groups = groups,
    updates = updates,
    steps = optimizer.steps,
    skipped = optimizer.skipped,
  }
  return saved, schedules, current.clip
end

--- The source that a run's model was built from, as it was named and where that led. Either tells it again, so a folder
--- may move, or be reached by another path.
---@alias moonshard.Origin { path: string, place: string }

---@param model table
---@return moonshard.Origin?
function settings.origin(model)
  local source = model.definition.source
  if not source then return nil end
  local place = require("moonshard.hub").name_of(source.path) or native.file.resolve(source.path) or source.path
  return { path = (source.path:gsub("(.)/+$", "%1")), place = place }
end

--- The `optimizer` and `run` of a checkpoint, as copies that later changes do not reach.
---@param run moonshard.Run
---@return moonshard.SavedOptimizer?
---@return table
function settings.record(run)
  local model, saved = run.model, nil
  local record = {
    position = run.data and run.data.position,
    data = run.data and run.data:settings(),
    origin = run.origin,
    dropout = model.definition.dropout,
    adapter = model.definition.adapter,
    seed = model.seed,
    precision = model.precision,
    reduction = model.reduction,
    dtype = live.dtype(model),
    frozen = setmetatable({}, native.json.array),
  }
  for _, param in ipairs(model.params) do
    record.frozen[#record.frozen + 1] = not param.trainable and param.name or nil
  end
  if run.optimizer then
    saved, record.schedules, record.clip = describe_optimizer(run.optimizer)
  end
  local done, text = pcall(native.json.encode, check.value("run.extra", run.extra, "table"))
  if not done then
    check.refuse("run:save: run.extra is saved as JSON, and it %s", text:match "cannot encode.*" or text)
  end
  record.extra = native.json.decode(text, { keep_nulls = true })
  return saved, record
end

--- The set of names in `allow`.
---@param call string
---@param allow string|string[]|nil
---@return table<string, true>
function settings.allowed(call, allow)
  local set = {}
  for _, key in ipairs(type(allow) == "table" and check.sorted_keys(allow) or { allow and 1 }) do
    local name = type(allow) == "table" and allow[key] or allow
    if math.type(key) ~= "integer" then check.refuse('%s: allow is a list of names, such as { "%s" }', call, key) end
    set[check.value(call .. ": each name in allow", tostring(name):gsub("%-", "_"), ALLOWED)] = true
  end
  return set
end

---@param a any
---@param b any
---@param tolerance number relative
---@return boolean
local function same(a, b, tolerance)
  if type(a) == "number" and type(b) == "number" then return a == b or math.abs(a - b) <= tolerance * math.abs(a) end
  if type(a) ~= "table" or type(b) ~= "table" then return (a or false) == (b or false) end
  for _, side in ipairs { a, b } do
    for key in pairs(side) do
      if not same(a[key], b[key], tolerance) then return false end
    end
  end
  return true
end

---@param value any
---@return string
local function show(value)
  if type(value) ~= "table" then return value == nil and "none" or tostring(value) end
  local words = {}
  for i, key in ipairs(check.sorted_keys(value)) do
    words[i] = (key == i and "" or key .. " ") .. show(value[key])
  end
  return "(" .. table.concat(words, ", ") .. ")"
end

--- Takes the name that `allow` knows a setting by, how a message calls it, and the saved and the present value.
---@alias moonshard.Differ fun(name: string, label: string, saved: any, present: any)

--- Compares parameter by parameter, so that the order of groups is of no account. PyTorch's schedulers leave the next
--- update's rate in a checkpoint, and do their sums in another order.
---@param run moonshard.Run
---@param source moonshard.Source
---@param step integer
---@param translate fun(name: string): string
---@param differ moonshard.Differ
local function compare_groups(run, source, step, translate, differ)
  local present, group_of, compared = run.optimizer:settings(math.max(step, 1)), {}, {}
  local recorded = source.run and source.run.schedules
  for number, group in ipairs(present.groups) do
    for _, name in ipairs(group.params) do
      group_of[run.model.by_name[name]] = number
    end
  end
  for i, saved in ipairs(source.groups) do
    for _, name in ipairs(saved.params or {}) do
      local number = group_of[run.model.by_name[translate(name)]]
      if number and not compared[i .. " " .. number] then
        compared[i .. " " .. number] = true
        local group, suffix = present.groups[number], #source.groups + #present.groups > 2 and " for " .. name or ""
        if recorded and recorded[i] and group.schedule and not same(recorded[i], group.schedule, 0) then
          differ("lr", "the lr schedule" .. suffix, recorded[i], group.schedule)
        end
        for _, option in ipairs(ALLOWED) do
          local equal = saved[option] == nil
            or same(saved[option], group[option], recorded and 0 or 1e-6)
            or option == "lr"
              and not recorded
              and same(saved.lr, run.optimizer:settings(step + 1).groups[number].lr, 1e-6)
          if not equal then differ(option, option .. suffix, saved[option], group[option]) end
        end
        if source.optimizer.algorithm == "adam" and (saved.weight_decay or 0) ~= 0 then
          differ("weight_decay", "weight decay", "added to the gradient (Adam)", "decoupled (AdamW)")
        end
      end
    end
  end
  if recorded and not same(source.run.clip, present.clip, 0) then
    differ("clip", "clip", source.run.clip, present.clip)
  end
end

---@param saved table
---@param present table
---@param differ moonshard.Differ
local function compare_data(saved, present, differ)
  for _, key in ipairs(check.sorted_keys(present)) do
    if key ~= "path" and key ~= "micro_batch" and not same(saved[key], present[key], 0) then
      if DATA_NAMES[key] then
        differ(key, key, saved[key], present[key])
      else
        local cause = saved.path == present.path and ", so the file, tokenizer, template or holdout differs" or ""
        differ("data", "data", ("%s (%s %s)"):format(saved.path, key, show(saved[key])),
          ("%s (%s)%s"):format(present.path, show(present[key]), cause))
      end
    end
  end
end

---@param model table
---@param source moonshard.Source
---@param translate fun(name: string): string
---@param differ moonshard.Differ
local function compare_model(model, source, translate, differ)
  local was_frozen, config = {}, model.definition.config
  for _, name in ipairs(source.run.frozen or {}) do
    was_frozen[translate(name)] = true
  end
  for _, param in ipairs(model.params) do
    if param.trainable == (was_frozen[param.name] or false) then
      differ(
        "trainable",
        param.name,
        param.trainable and "frozen" or "trainable",
        param.trainable and "it trainable" or "it frozen"
      )
    end
  end
  if not same(source.run.seed, model.seed, 0) then differ("seed", "the model's seed", source.run.seed, model.seed) end
  local dropout, adapter = model.definition.dropout, model.definition.adapter
  if dropout and source.run.dropout and dropout ~= source.run.dropout then
    differ("dropout", "dropout", source.run.dropout, dropout)
  end
  if adapter and source.adapter and adapter.alpha ~= source.adapter.alpha then
    differ("lora_alpha", "lora_alpha", source.adapter.alpha, adapter.alpha)
  end
  local saved = config and source.side_files and source.side_files["config.json"] and source:config() or {}
  for _, key in ipairs(check.sorted_keys(config or {})) do
    if not CONFIG_REMARKS[key] and saved[key] ~= nil and not same(saved[key], config[key], 0) then
      differ("config", "the config's " .. key, saved[key], config[key])
    end
  end
end

--- A resume reads no weights from where the recipe says to start, so naming another place would go unnoticed.
---@param run moonshard.Run
---@param saved table
---@param differ moonshard.Differ
local function compare_origin(run, saved, differ)
  local before, now = saved.origin, run.origin
  if not before or not now or (run.model.definition.source.run or {}).id == saved.id then return end
  if before.path ~= now.path and before.place ~= now.place then
    differ("from", "its start from", before.place, now.place)
  end
end

--- Refuses to go on from a source with other settings, unless they are allowed. Returns a note for each change.
---@param what string starts the refusal
---@param run moonshard.Run
---@param source moonshard.Source
---@param plans { model: moonshard.LoadPlan, optimizer: moonshard.LoadPlan? }
---@param options { allowed: table<string, true>, own: boolean? } `own` if the source is in the run's folder
---@return string[]
function settings.compare(what, run, source, plans, options)
  local seen, notes, refused, needed, saved, allowed = {}, {}, {}, {}, source.run, options.allowed
  local function differ(name, label, before, now)
    if seen[name] then return end
    seen[name], needed[#needed + 1] = true, not allowed[name] and name or nil
    table.insert(
      allowed[name] and notes or refused,
      ("it was saved with %s %s, and this run has %s"):format(label, show(before), show(now))
    )
  end
  if saved and saved.data and run.data then compare_data(saved.data, run.data:settings(), differ) end
  if saved then compare_model(run.model, source, plans.model.translate, differ) end
  if saved and options.own then compare_origin(run, saved, differ) end
  if plans.optimizer then
    compare_groups(run, source, plans.optimizer.counts.steps, plans.optimizer.translate, differ)
  end
  if #refused > 0 then
    check.refuse(
      '%s: %s.\n  Pass --allow %s (allow = { "%s" }) to go on with this run\'s, or use --from with a new --out '
        .. "to start from its weights.",
      what,
      table.concat(refused, ";\n  "),
      table.concat(needed, ","),
      table.concat(needed, '", "')
    )
  end
  local function rounding(label, before, now)
    if before and now and before ~= now then
      notes[#notes + 1] = ("it was saved with %s %s, and this run has %s, so sums will round differently"):format(
        label,
        before,
        now
      )
    end
  end
  rounding("micro_batch", saved and saved.data and saved.data.micro_batch, run.data and run.data.micro_batch)
  rounding("precision", saved and saved.precision, run.model.precision)
  rounding("tensor degree", saved and source.saved_mesh and source.saved_mesh.tensor, run.model.mesh.shape.tensor)
  rounding("reduction", saved and saved.reduction, run.model.reduction)
  return notes
end

return settings
