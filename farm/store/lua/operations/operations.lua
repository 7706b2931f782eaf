-- An operation is a cancel, hold, release, retry, alter, requeue or signal of a selection of any size.
-- "farm:operation:ID" holds the record "operation", the selection as numbered parts, and a field for each
-- step that the operation has yet to finish with. That field fences the step.
-- A part is {step, ranges (from, to, from, to...; absent for the whole step), whole_job, scheduling (for
-- alter), is_last (of its step)}.
local db = require("core.db")
local work_list = require("core.work_list")
local steps = require("jobs.steps")
local escalation = require("scheduling.escalation")
local recalls = require("operations.recalls")
local actions = require("operations.actions")

local operations = {}

local SCHEDULING_FIELDS = {
  "spec", "requirements", "queue", "direct_dispatch", "priority", "max_running", "retries", "no_rerun",
  "max_failures",
}
-- Seconds for which a completed operation can be confirmed.
local OPERATION_TTL = 86400
-- Each pass over the work list advances a change by one of the four stages of task_dependents.lua.
local PROPAGATION_PASSES = 4

function operations.set_scheduling(step, scheduling)
  for _, name in ipairs(SCHEDULING_FIELDS) do step[name] = scheduling[name] end
  if scheduling.per_node then
    step.requirements.tags = step.requirements.tags or {}
    step.requirements.tags[step.id] = scheduling.per_node
  end
  -- A class is evaluated by its first step, so a constraint of one step or job requires a separate class.
  local suffix = scheduling.per_node and step.id or step.has_hooks and step.job or ""
  step.scheduling_class =
    table.concat({ step.queue, step.priority, scheduling.class .. suffix, step.owner }, " ")
  escalation.set_maximums(step, scheduling.maximums)
  step.revision = step.revision + 1
end

function operations.set_begin_time(step, begin_at)
  step.begin_at = begin_at > db.now and begin_at or nil
  if step.begin_at then redis.call("ZADD", "farm:begin_timers", begin_at, step.id) end
end

-- A retried task may depend on tasks that the same operation retries. Its step is therefore blocked until
-- those changes have propagated.
local function pause_step(operation, step)
  local is_independent = operation.part_count == 1 and not step.task_dependencies
    and not operation.states.succeeded
  if is_independent or operation.paused_step == step.id then return end
  operation.paused_step, step.blocker_count = step.id, step.blocker_count + 1
end

-- Unblocks a paused step after the item has passed through the work list item.passes more times.
function operations.resume_step(item)
  local step = db.get_step(item.step)
  if item.passes > 0 then
    work_list.push({ kind = "resume_step", step = item.step, passes = item.passes - 1 })
  elseif step then
    step.blocker_count = step.blocker_count - 1
    steps.update_state(step)
    work_list.spend_budget(40)
  end
  return true
end

local function finish_step(operation, part, step)
  if operation.begin_at and part.scheduling then operations.set_begin_time(step, operation.begin_at) end
  if part.scheduling then
    operations.set_scheduling(step, part.scheduling)
    redis.call("PERSIST", "farm:blob:" .. step.spec)
    if redis.call("SADD", "farm:job_blobs:" .. step.job, step.spec) == 1 then
      redis.call("HINCRBY", "farm:blob_refcounts", step.spec, 1)
    end
    -- The new requirements may fit on other nodes, so all startable tasks must be dispatched again.
    step.startable_count = 0
  end
  if operation.paused_step == step.id then
    work_list.push({ kind = "resume_step", step = step.id, passes = PROPAGATION_PASSES })
  end
end

-- Returns whether the part is complete. Tasks change first: their new codes select the claims to recall.
local function apply_part(operation, part, step, progress, key)
  if operation.action == "retry" then pause_step(operation, step) end
  progress.applied = progress.applied or recalls.affects_only_claims(operation)
    or actions.apply(operation, part, step, progress)
  return progress.applied and recalls.recall_claims(operation, part, step, progress, key)
end

-- Applies the remaining parts of operation item.id, and removes its fence after the last.
function operations.apply(item)
  local key = "farm:operation:" .. item.id
  local operation = db.get(key, "operation")
  db.mark_dirty(operation)
  while operation.completed_parts < operation.part_count do
    local part = cmsgpack.unpack(redis.call("HGET", key, operation.completed_parts))
    local step, progress = db.get_step(part.step), operation.progress or { range_index = 1, task_count = 0 }
    if step and not apply_part(operation, part, step, progress, key) then
      operation.progress = progress
      steps.update_state(step)
      return false
    end
    redis.call("HDEL", key, operation.completed_parts, part.is_last and part.step or "")
    operation.completed_parts, operation.progress = operation.completed_parts + 1, nil
    operation.task_count = operation.task_count + progress.task_count
    if progress.task_count > 0 and operation.last_job_id ~= step.job then
      operation.job_count, operation.last_job_id = operation.job_count + 1, step.job
    end
    if step and part.is_last then finish_step(operation, part, step) end
    if step then steps.update_state(step) end
    if not work_list.spend_budget(50) and operation.completed_parts < operation.part_count then
      return false
    end
  end
  for index, id in ipairs(db.farm.fences) do
    if id == item.id then table.remove(db.farm.fences, index); break end
  end
  db.mark_dirty(db.farm)
  redis.call("UNLINK", key .. ":unchecked_claims")
  redis.call("EXPIRE", key, OPERATION_TTL)
  redis.call("EXPIRE", key .. ":claims", OPERATION_TTL)
  return true
end

return operations
