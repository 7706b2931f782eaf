-- Sizes batches of short tasks from step.duration_estimate, the recent duration of a task in microseconds.
local db = require("core.db")
local tasks = require("jobs.tasks")

local batching = {}

-- Microseconds of remaining work that one runner finishes before another could start.
local MIN_SHARED_DURATION = 6000
local MAX_BATCH_SIZE = 128

-- Returns how many tasks the next claim takes: as many as can start within the runner's batch window, but at
-- most half of this runner's share of the queued tasks, so that the other runners finish at the same time.
function batching.compute_batch_size(node, step)
  local duration, queued_count = step.duration_estimate, step.counts.q
  if not duration or db.farm.task_scripts or step.no_rerun then return 1 end
  -- A call that kills its runner loses its whole batch, so lost calls are rerun one per claim.
  if step.last_lost_call and tasks.find_queued(step, 1)[1] <= step.last_lost_call then return 1 end
  if queued_count * duration <= MIN_SHARED_DURATION then return queued_count end
  local runner_count = math.max(step.claim_count, math.min(node.capacity.cpus, step.max_running or math.huge))
  local max_size = step.call_token and PAGE_SIZE or MAX_BATCH_SIZE
  local window_size = math.ceil(db.request.batch_window / duration)
  return math.max(1, math.min(window_size, math.ceil(queued_count / runner_count / 2), max_size))
end

-- Consecutive jobs with the same owner and name probably have similar tasks. If the estimate is wrong, the
-- runner releases the rest of its batch as soon as one task outlasts the batch window.
function batching.inherit_estimate(step, previous_step)
  if not previous_step or previous_step.call_token or step.call_token then return end
  if previous_step.owner ~= step.owner or previous_step.name ~= step.name then return end
  if db.get_job(previous_step.job).name == db.get_job(step.job).name then
    step.duration_estimate = previous_step.duration_estimate
  end
end

-- The estimate rises to a longer `duration` at once, and falls towards a shorter one by the geometric mean.
function batching.update_estimate(step, duration)
  local mean = math.sqrt(duration * (step.duration_estimate or duration))
  step.duration_estimate = math.ceil(math.max(duration, mean))
end

return batching
