-- Applies an operation's action to the tasks of one part of its selection, within each script's budget.
local db = require("core.db")
local work_list = require("core.work_list")
local jobs = require("jobs.jobs")
local steps = require("jobs.steps")
local task_ranges = require("jobs.task_ranges")
local history = require("claims.history")

local actions = {}

local UNSTARTED_STATES = { held = true, waiting = true, queued = true }

local function count_tasks(step, states)
  local total, view = 0, VIEWS[step.view]
  for code, count in pairs(step.counts) do
    if states[view[code]] then total = total + count end
  end
  return total
end

-- On a whole step, these actions set a flag instead of changing tasks. Each returns the tasks affected.
local flag_actions = {}

function flag_actions.cancel(step, part)
  local task_count = step.closed and 0
    or count_tasks(step, UNSTARTED_STATES) + count_tasks(step, { running = true })
  local job = db.get_job(step.job)
  -- A step that has ended keeps its result. Closing it only prevents an upstream retry from restarting it.
  step.interrupted = step.interrupted or step.active_state ~= nil
  step.closed = step.closed or step.view == "skipped" and "skipped" or "cancelled"
  if part.whole_job and not job.ended_at then
    job.cancelled = true
    jobs.update_state(job)
  end
  return task_count
end

function flag_actions.hold(step)
  step.held = true
  return count_tasks(step, { waiting = true, queued = true })
end

-- If the step was held before its canaries ended, only the canaries are released.
function flag_actions.release(step)
  if step.held and step.canaries and not step.canary_failed then
    step.held = nil
    return (step.counts.q or 0) + (step.counts.w or 0)
  end
  step.held, step.canaries, step.canary_failed = nil, nil, nil
  return count_tasks(step, { held = true })
end

-- To release or retry some tasks of a held or closed step, the step's flag is first replaced by the
-- equivalent code in every task. Returns whether that is complete.
local function expand_flag(step, action, progress)
  local transition
  if action == "release" and step.held then transition = "hold" end
  if action == "retry" and step.closed then transition = step.closed == "skipped" and "seal" or "cancel" end
  if not transition then return true end
  local from = progress.expanded_until or 0
  progress.expanded_until = task_ranges.apply_transition(step, from, step.total, transition)
  if progress.expanded_until < step.total then return false end
  if transition == "hold" then step.held = nil else step.closed, step.interrupted = nil, nil end
  steps.update_state(step)
  return true
end

local function reset_retry_counts(step, ordinal)
  local retry_counts, job = history.update_retry_counts(step, ordinal, 1), db.get_job(step.job)
  retry_counts.failures, retry_counts.losses, retry_counts.failed_on, job.cancelled = 0, 0, nil, nil
  db.mark_dirty(job)
  -- --max-failures counts from zero again. Otherwise the remaining failures would skip the retried task.
  step.failure_baseline = step.max_failures and step.counts.f
  work_list.spend_budget(4)
end

local function apply_to_tasks(operation, part, step, progress, should_count)
  local action, view = operation.action, VIEWS[step.view]
  local transition = action == "cancel" and step.view == "skipped" and "seal" or action
  local ranges = part.ranges or { 0, step.total }
  local function is_selected(code)
    return not operation.states or operation.states[view[code]]
  end
  local function on_change(ordinal, old_code)
    local old_state = view[old_code]
    if action == "retry" then reset_retry_counts(step, ordinal) end
    local keeps_state = old_state == "skipped" or old_state == "held" and action == "hold"
      or old_state == "running" and action ~= "cancel"
    if should_count and not keeps_state then progress.task_count = progress.task_count + 1 end
  end
  while ranges[progress.range_index] do
    local from, to = progress.from or ranges[progress.range_index], ranges[progress.range_index + 1]
    progress.from = task_ranges.apply_transition(step, from, to, transition, is_selected, on_change)
    if progress.from < to then return false end
    progress.range_index, progress.from = progress.range_index + 2, nil
    if not work_list.spend_budget(1) and ranges[progress.range_index] then return false end
  end
  return true
end

-- Returns whether the part is complete. `progress` holds the position and the count of affected tasks.
function actions.apply(operation, part, step, progress)
  local action, counts = operation.action, step.counts
  if action == "alter" then
    -- A part without scheduling options only extends running tasks, which recalls.lua counts.
    if part.scheduling then progress.task_count = count_tasks(step, UNSTARTED_STATES) end
    return true
  end
  if action == "retry" then
    if step.prepare_failed and not step.closed then
      progress.task_count = count_tasks(step, { skipped = true })
      step.prepare_failed, db.get_job(step.job).prepare_failed_nodes = nil, {}
    end
    if not (counts.f or operation.states.succeeded and counts.s) then return true end
  end
  if flag_actions[action] and not part.ranges and not operation.states then
    if not progress.flag_applied then
      progress.task_count, progress.flag_applied = flag_actions[action](step, part), true
    end
    local has_task_holds = counts.W or counts.Q or counts.B or counts.R or counts.K
    if action ~= "release" or step.canaries or not has_task_holds then return true end
    return apply_to_tasks(operation, part, step, progress, false)
  end
  if step.closed and action ~= "retry" then return true end
  step.partly_cancelled = step.partly_cancelled or action == "cancel" or nil
  return expand_flag(step, action, progress) and apply_to_tasks(operation, part, step, progress, true)
end

return actions
