#!lua flags=allow-oom
-- Renews a claim's lease for its running task, commits the reported tasks, requeues the rest of the batch
-- and acknowledges a recall. Idempotent.
-- Request: node, runner, serial, current_ordinal, reports, task_duration, idle (the task is using no CPU),
--   progress ({CPU microseconds, peak KiB, latest result or nil}).
-- Reply: time_limit (milliseconds, if the task's limit was extended),
--   lease (milliseconds), signals (all that have been requested for the claim), wait_remaining
--   (milliseconds for which the task still counts as waiting for other jobs), and decision:
--   "continue": the task continues;
--   "cancelled": the runner terminates the task;
--   "requeued": the runner terminates the task because its node is stopping;
--   "user_requeued": the runner terminates the task because a user has requeued it;
--   "preempted": the runner terminates the task because an ordinary task needs its resources;
--   "lost": the claim has expired or is unknown, and the runner kills the task.
local db = require("core.db")
local transaction = require("core.transaction")
local tasks = require("jobs.tasks")
local steps = require("jobs.steps")
local history = require("claims.history")
local allocations = require("claims.allocations")
local outcomes = require("claims.outcomes")
local claims = require("claims.claims")
local leases = require("claims.leases")
local placement = require("scheduling.placement")
local loans = require("scheduling.loans")

local request = db.request
local claim = db.get_claim(request.node, request.runner)
local job = claim and claim.serial == request.serial and db.get_job(claim.job)
if not job then return cmsgpack.pack({ decision = "lost" }) end

local node, ordinal = db.get_node(claim.node), request.current_ordinal
local step = claim.kind == "task" and db.get_step(claim.step)
claims.apply_reports(node, claim, request.reports, ordinal)
leases.extend(claim)
node.recalled[claim.runner] = nil
db.mark_dirty(node)

-- An expired claim continues if no other attempt has started and its resources are still free.
local function try_restore_claim()
  local attempt_number = claims.get_attempt_number(claim, 1)
  if not (step and node.state == "up" and claims.is_reclaimable(step, ordinal, attempt_number)) then
    return
  end
  -- A task that was reported as failed may have started its dependents, so it must not continue.
  if tasks.get_code(step, ordinal) == "f" then return end
  if steps.is_fenced(step) or step.claim_count >= (step.max_running or math.huge) then return end
  if not allocations.try_restore(claim, node, step) then return end
  local retry_counts = history.update_retry_counts(step, ordinal, attempt_number)
  retry_counts.losses, claim.expired = math.max(0, retry_counts.losses - 1), nil
  tasks.apply_transition(step, ordinal, "reclaim")
end

if claim.expired then try_restore_claim() end
if step then steps.update_state(step) end

local decision = "continue"
if claim.expired or not claim.ordinals[1] then
  decision = "lost"
elseif step and outcomes.is_cancel_pending(step, ordinal) then
  decision = "cancelled"
elseif claim.kind == "prepare" and (job.cancelled or not next(job.active_counts)) then
  decision = "cancelled"
elseif node.evicting and claim.kind ~= "release" then
  decision = "requeued"
elseif claim.requeue_ordinal == ordinal then
  decision = "user_requeued"
elseif placement.get_preemption(node) and placement.get_preemption(node).runners[claim.runner] then
  decision = "preempted"
end
if request.progress and step and decision ~= "lost" then
  local result = request.progress[3]
  claim.cpu_time, claim.max_rss_kib = request.progress[1], request.progress[2]
  if result then
    claim.has_result = true
    redis.call("HSET", "farm:results:" .. step.id, ordinal, result)
  end
end
local wait_remaining = math.max(0, (claim.wait_expires_at or 0) - db.monotonic)
loans.set_lending(claim, node, decision == "continue" and wait_remaining > 0 and request.idle == true)
return transaction.commit({
  decision = decision, lease = db.farm.lease, signals = claim.signals, wait_remaining = wait_remaining,
  time_limit = claim.extension and claim.extension.ordinal == ordinal and claim.extension.time_limit or nil,
}, node)
