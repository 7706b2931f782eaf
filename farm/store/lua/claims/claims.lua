-- A claim is a runner's exclusive right to run a batch of tasks, or one node prepare or node release.
-- A runner holds at most one. Its random id and the claim's serial form the fencing token of every report.
-- claim.ordinals lists the unreported tasks, which are all on one page. claim.attempt_numbers has their
-- attempt numbers, and is absent while no task of the step has been retried.
local db = require("core.db")
local tasks = require("jobs.tasks")
local jobs = require("jobs.jobs")
local steps = require("jobs.steps")
local history = require("claims.history")
local allocations = require("claims.allocations")
local outcomes = require("claims.outcomes")
local call_results = require("calls.call_results")
local batching = require("scheduling.batching")
local escalation = require("scheduling.escalation")

local claims = {}

function claims.get_attempt_number(claim, index)
  return claim.attempt_numbers and claim.attempt_numbers[index] or 1
end

local function create_claim(node, job, kind, step)
  local request = db.request
  local claim = db.create("farm:claims:" .. node.name, request.runner, {
    node = node.name, runner = request.runner, serial = request.serial, kind = kind, job = job.id,
    step = step and step.id, revision = step and step.revision or 1, claimed_at = db.now_microseconds,
    expires_at = db.monotonic + db.farm.lease, log_offset = request.log_offsets[tostring(job.id)],
    index_version = db.farm.index_version,
  })
  local scripts = db.farm.task_scripts
  if scripts then
    claim.node_scripts =
      { prolog = scripts.prolog, epilog = scripts.epilog, timeout = scripts.timeout, owner = job.owner }
  end
  allocations.allocate(claim, node, step)
  job.started_at = job.started_at or db.now
  return claim
end

-- `kind` is "prepare", which takes the resources of one task of `step`, or "release", which takes none.
function claims.claim_hook(node, job, kind, step)
  local claim = create_claim(node, job, kind, step)
  job.hook_attempt_count = (job.hook_attempt_count or 0) + 1
  claim.spec, claim.first_ordinal, claim.ordinals = job[kind], 0, { 0 }
  claim.attempt_numbers = { job.hook_attempt_count }
  jobs.set_host_state(job, node, kind == "prepare" and "preparing" or "releasing")
  if step then steps.update_state(step) end
  return claim
end

-- Claims a batch of the step's queued tasks, or its job's node prepare if that has not yet run on the node.
function claims.claim_tasks(node, step)
  local job = db.get_job(step.job)
  if step.has_hooks and not job.hosts[node.name] then
    if job.prepare then return claims.claim_hook(node, job, "prepare", step) end
    jobs.set_host_state(job, node, "ready")
  end
  local claim = create_claim(node, job, "task", step)
  claim.limits = escalation.get_next_limits(step)
  claim.is_calls = step.call_token and true
  claim.spec, claim.ordinals = step.spec, tasks.find_queued(step, batching.compute_batch_size(node, step))
  claim.first_ordinal, claim.attempt_numbers = claim.ordinals[1], step.has_retry_counts and {}
  for index, ordinal in ipairs(claim.ordinals) do
    tasks.apply_transition(step, ordinal, index == 1 and "claim" or "batch")
    if step.has_retry_counts then
      local retry_counts = history.get_retry_counts(step, ordinal)
      claim.attempt_numbers[index] = (retry_counts and retry_counts.attempts or 0) + 1
    end
  end
  if node.reserved_step == step.id then node.reserved_step = nil end
  steps.update_state(step)
  return claim
end

-- Returns whether an attempt whose lease expired is still its task's latest, so that it may yet count.
function claims.is_reclaimable(step, ordinal, attempt_number)
  local retry_counts = history.get_retry_counts(step, ordinal)
  return not step.closed and retry_counts ~= nil and retry_counts.attempts == attempt_number
    and TRANSITIONS.reclaim[tasks.get_code(step, ordinal)] ~= nil
end

local function apply_report(node, claim, step, ordinal, attempt_number, report)
  local outcome, result = report[2], report[4]
  history.add_record(claim, report[3])
  if not step then
    if not claim.expired then outcomes.apply_to_hook(node, claim, outcome) end
    return
  end
  if claim.expired then
    -- The attempt was recorded as lost. A late report changes the task only if the attempt really finished.
    local has_finished = outcome ~= "lost" and outcome ~= "requeued"
    if not (has_finished and claims.is_reclaimable(step, ordinal, attempt_number)) then
      return step.call_token and call_results.discard_staged(step, ordinal, attempt_number)
    end
    tasks.apply_transition(step, ordinal, "reclaim")
  end
  if step.call_token then
    outcomes.apply_to_task(node, step, ordinal, attempt_number, outcome, claim)
    return call_results.add(step, ordinal, attempt_number, result)
  elseif result then
    redis.call("HSET", "farm:results:" .. step.id, ordinal, result)
  elseif attempt_number > 1 or claim.has_result then
    redis.call("HDEL", "farm:results:" .. step.id, ordinal)
  end
  -- A task that requests its own requeue may exit before its runner receives the recall.
  if claim.requeue_ordinal == ordinal then outcome = "requeued" end
  outcomes.apply_to_task(node, step, ordinal, attempt_number, outcome, claim)
end

-- Applies `reports`, each {ordinal, outcome, packed record, result}, and requeues the claim's other tasks
-- except `current_ordinal`. A report for a task that the claim no longer holds is a duplicate and is ignored.
function claims.apply_reports(node, claim, reports, current_ordinal)
  local step, reports_by_ordinal, current_attempt = claim.kind == "task" and db.get_step(claim.step), {}, nil
  for _, report in ipairs(reports) do reports_by_ordinal[report[1]] = report end
  for index, ordinal in ipairs(claim.ordinals) do
    local attempt_number = claims.get_attempt_number(claim, index)
    if reports_by_ordinal[ordinal] then
      apply_report(node, claim, step, ordinal, attempt_number, reports_by_ordinal[ordinal])
    elseif ordinal == current_ordinal then
      current_attempt = attempt_number
      if step and not claim.expired then tasks.apply_transition(step, ordinal, "promote") end
    elseif claim.expired then
      history.add_outcome(claim, ordinal, attempt_number, "requeued")
    elseif step then
      tasks.apply_transition(step, ordinal, "requeue")
    else
      outcomes.apply_to_hook(node, claim, "unstarted")
    end
  end
  call_results.flush(step)
  claim.ordinals = { current_attempt and current_ordinal }
  claim.attempt_numbers = current_attempt and { current_attempt }
  if step and db.request.task_duration then batching.update_estimate(step, db.request.task_duration) end
end

-- Deletes a claim that holds no more tasks. Returns whether its job or owner has used up its quantum.
function claims.close(node, claim)
  local quantum_expired = false
  if not claim.expired then
    allocations.free(claim, node)
    quantum_expired = allocations.charge_time(claim)
  end
  node.recalled[claim.runner] = nil
  db.mark_dirty(node)
  db.delete(claim)
  local step = claim.step and db.get_step(claim.step)
  if step then steps.update_state(step) end
  return quantum_expired
end

return claims
