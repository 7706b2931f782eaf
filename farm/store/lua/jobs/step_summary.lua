-- Summarizes a step's task counts and flags as three values:
--   view: how its task codes map to states (VIEWS), so that one flag holds or cancels any number of tasks;
--   active_state: "running", "queued", "waiting" or "held", or nil once the step has ended;
--   fault: why it does not count as succeeded: "failed", "cancelled", "skipped", "unneeded" or nil.
local db = require("core.db")

local step_summary = {}

function step_summary.compute_view(step)
  if step.closed then return step.closed end
  -- Skipped calls never run: their futures have already failed, and their arguments are deleted.
  if step.call_token and step.view == "skipped" and step.total > 0 then return "skipped" end
  local at_failure_limit = step.max_failures
    and (step.counts.f or 0) - (step.failure_baseline or 0) >= step.max_failures
  if at_failure_limit or step.prepare_failed or next(step.broken_dependencies) then return "skipped" end
  if step.held then return "held" end
  if step.blocker_count > 0 or step.begin_at then return "waiting" end
  return "open"
end

-- A step that is skipped because nothing failed, such as an error handler, is "unneeded". Unlike "skipped",
-- that fault lets its job succeed.
function step_summary.get_skip_fault(step)
  for _, status in pairs(step.broken_dependencies) do
    if status ~= "unneeded" then return "skipped" end
  end
  local is_unneeded = next(step.broken_dependencies) ~= nil
  for _, edge in ipairs(step.task_dependencies or {}) do
    local upstream = db.get_step(edge.upstream)
    is_unneeded = is_unneeded or upstream and upstream.job == step.job and upstream.fault == "unneeded"
  end
  return is_unneeded and "unneeded" or "skipped"
end

-- Returns whether the step has tasks and none of them is pending.
function step_summary.has_started(step)
  for code in pairs(step.counts) do
    local state = VIEWS[step.view][code]
    if state == "queued" or state == "waiting" or state == "held" then return false end
  end
  return step.total > 0
end

-- Returns the active state and the fault that follow from the step's tasks.
function step_summary.summarize_tasks(step)
  local states, view = {}, VIEWS[step.view]
  for code in pairs(step.counts) do states[view[code]] = true end
  local active_state = states.running and "running" or states.queued and "queued"
    or states.waiting and "waiting" or states.held and "held" or nil
  local fault = step.interrupted and states.cancelled and "cancelled"
    or (states.failed or step.prepare_failed) and "failed"
    or states.cancelled and "cancelled"
    or states.skipped and step_summary.get_skip_fault(step) or nil
  return active_state, fault
end

return step_summary
