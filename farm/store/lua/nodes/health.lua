-- Detects a faulty node that fails every task, before it has failed a whole array.
-- After SUSPECT_FAILURES consecutive failures, a node backs off from that scheduling class so that other
-- nodes retry the tasks. Each such task that succeeds elsewhere is a fault of the node: its recent failures
-- are retried without counting towards --retries, and at MAX_FAULTS it is drained. A success on the node, or
-- a failure of one of those tasks elsewhere, resets its counts.
local db = require("core.db")
local tasks = require("jobs.tasks")
local steps = require("jobs.steps")
local history = require("claims.history")
local liveness = require("nodes.liveness")
local placement = require("scheduling.placement")
local available_nodes = require("scheduling.available_nodes")

local health = {}

local SUSPECT_FAILURES, MAX_FAULTS, MAX_RECORDED_FAILURES = 3, 3, 1000
local BACKOFF_MILLISECONDS = 10000

function health.reset_failures(node)
  if not node.consecutive_failures then return end
  node.consecutive_failures, node.fault_count, node.backoff = nil, nil, nil
  redis.call("DEL", "farm:node_failures:" .. node.name)
  db.mark_dirty(node)
end

local function retry_recorded_failures(node)
  local key, changed_steps = "farm:node_failures:" .. node.name, {}
  for _, packed in ipairs(redis.call("LRANGE", key, 0, -1)) do
    local step_id, ordinal, attempt_number = cmsgpack.unpack(packed)
    local step = db.get_step(step_id)
    -- Only a user may restart a step that has ended or has been cancelled, even in part.
    if step and step.active_state and not step.closed and not step.partly_cancelled then
      local retry_counts = history.update_retry_counts(step, ordinal, attempt_number)
      retry_counts.failures = math.max(0, retry_counts.failures - 1)
      -- A failed call is not retried, because its submitter has already received the exception.
      if retry_counts.attempts == attempt_number and tasks.get_code(step, ordinal) == "f"
        and not step.call_token then
        tasks.apply_transition(step, ordinal, "retry")
      end
      changed_steps[step] = true
    end
  end
  redis.call("DEL", key)
  for step in pairs(changed_steps) do steps.update_state(step) end
end

-- Returns the other node on which the task last failed, if that node has had no success since.
local function get_failing_node(node, retry_counts)
  local other = retry_counts and retry_counts.failed_on and db.get_node(retry_counts.failed_on)
  return other and other ~= node and other.consecutive_failures and other or nil
end

function health.record_success(node, retry_counts)
  health.reset_failures(node)
  local failing_node = get_failing_node(node, retry_counts)
  if not failing_node then return end
  failing_node.fault_count, failing_node.backoff = (failing_node.fault_count or 0) + 1, nil
  db.mark_dirty(failing_node)
  if failing_node.consecutive_failures >= SUSPECT_FAILURES then retry_recorded_failures(failing_node) end
  if failing_node.fault_count >= MAX_FAULTS then
    failing_node.drain_reason = failing_node.drain_reason
      or "tasks that failed here keep succeeding on other nodes"
    available_nodes.update(failing_node)
    health.reset_failures(failing_node)
  end
end

local function has_alternative_node(node, step)
  for _, other in ipairs(db.list_nodes()) do
    local is_healthy = (other.consecutive_failures or 0) < SUSPECT_FAILURES and other.consuming
    if other ~= node and is_healthy and liveness.is_accepting(other)
      and not placement.find_mismatch(other, step) then
      return true
    end
  end
  return false
end

-- Returns whether the task should be retried on another node. Only a task that is safe to run again counts
-- against the node: one that has --retries, or one that never started.
function health.record_failure(node, step, ordinal, attempt_number, launch_failed)
  local failing_node = get_failing_node(node, history.get_retry_counts(step, ordinal))
  if failing_node then
    health.reset_failures(failing_node)
    return false
  end
  if not (launch_failed or step.retries) then return false end
  node.consecutive_failures = (node.consecutive_failures or 0) + 1
  db.mark_dirty(node)
  if node.consecutive_failures <= MAX_RECORDED_FAILURES then
    redis.call("RPUSH", "farm:node_failures:" .. node.name, cmsgpack.pack(step.id, ordinal, attempt_number))
  end
  return node.consecutive_failures >= SUSPECT_FAILURES and has_alternative_node(node, step)
end

function health.start_backoff(node, step)
  node.backoff = {
    scheduling_class = step.scheduling_class, step = step.id,
    expires_at = db.monotonic + BACKOFF_MILLISECONDS,
  }
end

return health
