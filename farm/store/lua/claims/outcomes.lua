-- Applies an attempt's outcome to its task or, for a node prepare or release, to its job's host state.
-- An outcome is succeeded, cancelled, requeued, deferred, held, lost, or the reason of a failure.
-- succeeded_with_leftovers is a success after which idle processes were terminated.
local db = require("core.db")
local tasks = require("jobs.tasks")
local jobs = require("jobs.jobs")
local steps = require("jobs.steps")
local placement = require("scheduling.placement")
local escalation = require("scheduling.escalation")
local health = require("nodes.health")
local history = require("claims.history")
local requeue_delays = require("claims.requeue_delays")

local outcomes = {}

-- Returns whether a claimed task has been cancelled, so that it must stop and must not be requeued.
function outcomes.is_cancel_pending(step, ordinal)
  local code = tasks.get_code(step, ordinal)
  return step.closed ~= nil or code == "x" or code == "y"
end

-- Returns the transition for a failed attempt.
local function handle_failure(node, step, ordinal, attempt_number, outcome, claim)
  if outcomes.is_cancel_pending(step, ordinal) then return "fail" end
  if escalation.raise_limit(node, step, claim, ordinal, attempt_number, outcome) then return "requeue" end
  local launch_failed = outcome == "launch"
  local is_node_suspect = health.record_failure(node, step, ordinal, attempt_number, launch_failed)
  if not step.retries and not is_node_suspect then return "fail" end
  local retry_counts = history.update_retry_counts(step, ordinal, attempt_number)
  -- A task that never started on a suspect node gets one attempt elsewhere that --retries does not count.
  local is_free_retry = is_node_suspect and launch_failed and not retry_counts.failed_on
  retry_counts.failed_on = node.name
  if not is_free_retry then
    retry_counts.failures = retry_counts.failures + 1
    if retry_counts.failures > (step.retries or 0) then return "fail" end
  end
  if is_node_suspect then health.start_backoff(node, step) end
  return "requeue"
end

-- Returns the transition for a lost attempt.
local function handle_loss(step, ordinal, attempt_number)
  if outcomes.is_cancel_pending(step, ordinal) then return "stop" end
  local retry_counts = history.update_retry_counts(step, ordinal, attempt_number)
  retry_counts.losses = retry_counts.losses + 1
  if step.call_token then step.last_lost_call = math.max(ordinal, step.last_lost_call or 0) end
  return (step.no_rerun or retry_counts.losses > db.farm.max_reruns) and "fail" or "requeue"
end

function outcomes.apply_to_task(node, step, ordinal, attempt_number, outcome, claim)
  local transition
  if outcome == "succeeded" or outcome == "succeeded_with_leftovers" then
    transition = "succeed"
    if outcome ~= "succeeded" then step.leftover_task_count = (step.leftover_task_count or 0) + 1 end
    if attempt_number > 1 or node.consecutive_failures then
      health.record_success(node, history.get_retry_counts(step, ordinal))
    end
  elseif outcome == "cancelled" then
    transition = "stop"
  elseif outcome == "requeued" or outcome == "held" then
    if outcome == "held" then tasks.apply_transition(step, ordinal, "hold") end
    transition = outcomes.is_cancel_pending(step, ordinal) and "stop" or "requeue"
  elseif outcome == "deferred" then
    transition = outcomes.is_cancel_pending(step, ordinal) and "stop" or "rest"
    if transition == "rest" then requeue_delays.start(step, ordinal) end
  elseif outcome == "lost" then
    transition = handle_loss(step, ordinal, attempt_number)
  else
    transition = handle_failure(node, step, ordinal, attempt_number, outcome, claim)
  end
  if attempt_number > 1 or transition == "requeue" or transition == "rest" then
    history.update_retry_counts(step, ordinal, attempt_number)
  end
  assert(tasks.apply_transition(step, ordinal, transition), "outcome reported for an unclaimed task")
end

-- Excludes the node from the job, and fails each step that has no usable node left and would wait forever.
local function record_prepare_failure(job, node)
  job.prepare_failed_nodes[node.name] = true
  local nodes = db.list_nodes()
  for number = 1, job.step_count do
    local step = db.get_step(job.id .. ":" .. number)
    local has_usable_node, has_failed_node = false, false
    for _, other in ipairs(nodes) do
      local mismatch = placement.find_mismatch(other, step)
      has_usable_node = has_usable_node or not mismatch and other.state == "up"
      has_failed_node = has_failed_node or mismatch == "prepare_failed"
    end
    if step.active_state and has_failed_node and not has_usable_node then
      step.prepare_failed = true
      steps.update_state(step)
    end
  end
end

-- Counts a lost node prepare, and returns whether it has exceeded max_reruns on that node.
local function count_prepare_loss(job, node)
  job.prepare_losses = job.prepare_losses or {}
  local loss_count = (job.prepare_losses[node.name] or 0) + 1
  job.prepare_losses[node.name] = loss_count <= db.farm.max_reruns and loss_count or nil
  return loss_count > db.farm.max_reruns
end

-- `outcome` may also be "unstarted", for a hook whose runner closed the claim without running it.
function outcomes.apply_to_hook(node, claim, outcome)
  local job, host_state = db.get_job(claim.job), nil
  local was_interrupted = outcome == "requeued" or outcome == "unstarted"
  if claim.kind == "release" then
    host_state = was_interrupted and "due" or nil
  elseif outcome == "succeeded" or outcome == "succeeded_with_leftovers" then
    host_state = "ready"
  elseif outcome ~= "unstarted" then
    -- The prepare may have had partial effects, which the release must undo.
    host_state = job.release and "due" or nil
    local may_rerun = was_interrupted or outcome == "cancelled"
      or outcome == "lost" and not count_prepare_loss(job, node)
    if not may_rerun then record_prepare_failure(job, node) end
  end
  jobs.set_host_state(job, node, host_state)
  jobs.update_state(job)
end

return outcomes
