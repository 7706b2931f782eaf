-- Propagates a change of a step to the scheduling index, the dispatch messages, its dependents and its job.
local db = require("core.db")
local events = require("core.events")
local work_list = require("core.work_list")
local tasks = require("jobs.tasks")
local step_summary = require("jobs.step_summary")
local placement = require("scheduling.placement")
local class_index = require("scheduling.class_index")
local dispatch = require("scheduling.dispatch")
local escalation = require("scheduling.escalation")
local jobs = require("jobs.jobs")
local notifications = require("jobs.notifications")

local steps = {}

-- steps.between_claims is the step, if any, whose Python interpreter is between two claims in this script.
reset_per_call(function() steps.between_claims = nil end)

-- Seconds for which call results are kept for a silent submitter, which may be a suspended laptop.
steps.RESULT_TTL = 7 * 86400

-- Returns whether an operation in progress has yet to finish with the step. A fenced step starts no task.
function steps.is_fenced(step)
  for _, id in ipairs(db.farm.fences) do
    if redis.call("HEXISTS", "farm:operation:" .. id, step.id) == 1 then return true end
  end
  return false
end

local function is_final_view(view)
  return view == "skipped" or view == "cancelled"
end
steps.is_final_view = is_final_view

function steps.expects_calls(step)
  return step.accepts_calls and not is_final_view(step.view)
end

-- Releases the step's other tasks once all its canaries have ended without a failure.
local function check_canaries(step)
  local any_pending, any_failed = false, nil
  for _, ordinal in ipairs(step.canaries) do
    local state = tasks.get_state(step, ordinal)
    if state == "failed" then
      any_failed = true
    elseif state ~= "succeeded" and state ~= "cancelled" and state ~= "skipped" then
      any_pending = true
    end
  end
  if any_failed and not step.canary_failed then
    local job = db.get_job(step.job)
    events.wake_waiters(job)
    notifications.add(job, "canary")
  end
  step.canary_failed = any_failed
  if not any_pending and not any_failed and not is_final_view(step.view) then
    step.canaries = nil
    work_list.push({ kind = "release_tasks", step = step.id, from = 0 })
  end
end

-- A step of calls stays active without tasks while one of its interpreters is alive or more calls may come.
local function summarize_call_step(step, active_state, fault)
  local has_interpreter = step.claim_count > 0 or step == steps.between_claims
  active_state = active_state or has_interpreter and "running"
    or steps.expects_calls(step) and "waiting" or nil
  if not active_state then
    redis.call("EXPIRE", "farm:calls:" .. step.id, steps.RESULT_TTL)
    redis.call("EXPIRE", "farm:call_results:" .. step.id, steps.RESULT_TTL)
  end
  -- The step can be skipped before it has any task whose state would show that.
  if step.view == "skipped" and step.total == 0 then fault = fault or step_summary.get_skip_fault(step) end
  return active_state, step.accepts_calls and step.closed == "cancelled" and "cancelled" or fault
end

local function move_count(counts, old_key, new_key)
  if old_key then db.increment(counts, old_key, -1) end
  if new_key then db.increment(counts, new_key, 1) end
end

-- Call this after changing a step's tasks or flags. It also marks the step as dirty.
function steps.update_state(step)
  local view = step_summary.compute_view(step)
  local changed_ranges, requeued_ranges = tasks.pop_changed_ranges(step)
  if view ~= step.view then
    if step.has_task_dependents and (is_final_view(view) or is_final_view(step.view)) then
      changed_ranges = { { 0, step.total } }
    end
    step.view = view
    events.add("views", { step.id, view })
  end
  if changed_ranges then
    work_list.push({ kind = "notify_task_dependents", step = step.id, ranges = changed_ranges, index = 0 })
  end
  if requeued_ranges then
    for _, range in ipairs(requeued_ranges) do
      work_list.push({ kind = "evaluate_tasks", downstream = step.id, from = range[1], to = range[2] })
    end
  end
  if step.canaries then check_canaries(step) end
  if step.escalated_count then escalation.update_requirements(step) end

  local startable_count = placement.count_startable(step)
  if startable_count < 0 or startable_count > 0 and steps.is_fenced(step) then startable_count = 0 end
  class_index.set_step_class(step, startable_count > 0 and step.scheduling_class or nil)
  if startable_count ~= step.startable_count then
    dispatch.offer_tasks(step, startable_count - step.startable_count)
  end
  step.startable_count = startable_count
  db.mark_dirty(step)

  local active_state, fault = step_summary.summarize_tasks(step)
  if step.call_token then active_state, fault = summarize_call_step(step, active_state, fault) end
  local has_started = step.has_start_dependents and step_summary.has_started(step)
  if active_state ~= step.active_state or fault ~= step.fault then
    local job = db.get_job(step.job)
    move_count(job.active_counts, step.active_state, active_state)
    move_count(job.fault_counts, step.fault, fault)
    step.active_state, step.fault = active_state, fault
    jobs.notify_dependents(step, not active_state, has_started)
    jobs.update_state(job)
  elseif step.has_start_dependents then
    jobs.notify_dependents(step, not active_state, has_started)
  end
end

return steps
