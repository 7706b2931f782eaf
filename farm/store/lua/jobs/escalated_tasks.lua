-- The queue of a step's escalated tasks, which --max-mem or --max-time has given higher limits.
-- "farm:escalated_tasks:STEP" holds those that are queued, smallest first. They start after the step's other
-- queued tasks, so that a task that waits for a large node does not block the tasks that fit elsewhere.
local history = require("claims.history")

local escalated_tasks = {}

-- Returns the task's own {mem, time_limit}, or nil if it has not been escalated.
function escalated_tasks.get_limits(step, ordinal)
  local retry_counts = step.escalated_count and history.get_retry_counts(step, ordinal)
  return retry_counts and retry_counts.limits
end

-- Call this when a task enters or leaves the code "q".
function escalated_tasks.set_queued(step, ordinal, is_queued)
  local limits, key = escalated_tasks.get_limits(step, ordinal), "farm:escalated_tasks:" .. step.id
  if not limits then return end
  step.escalated_count = step.escalated_count
    + (is_queued and redis.call("ZADD", key, limits.mem or 0, ordinal) or -redis.call("ZREM", key, ordinal))
end

-- Returns the ordinal of the escalated task that starts next, or nil if an ordinary task does or none.
function escalated_tasks.find_next(step)
  if step.escalated_count ~= step.counts.q then return nil end
  return tonumber(redis.call("ZRANGE", "farm:escalated_tasks:" .. step.id, 0, 0)[1])
end

return escalated_tasks
