-- --max-mem and --max-time: a task that exceeds a limit is requeued with that limit doubled.
-- A step's requirements and scheduling class are always those of the task that starts next, so placement,
-- reservations and allocations apply to an escalated task as to any other. step.escalation keeps the
-- values of the step's revision.
local db = require("core.db")
local escalated_tasks = require("jobs.escalated_tasks")
local history = require("claims.history")
local placement = require("scheduling.placement")
local quotas = require("scheduling.quotas")

local escalation = {}

local LIMIT_BY_OUTCOME = { memory = "mem", timeout = "time_limit" }

-- Returns the {mem, time_limit} with which the step's next task starts, or nil if it cannot escalate.
function escalation.get_next_limits(step)
  local requirements = step.requirements
  return step.escalation and { mem = requirements.resources.mem, time_limit = requirements.time_limit }
end

-- Returns whether the step's next task has the same limits as the tasks of `claim`.
function escalation.has_same_limits(step, claim)
  local limits, previous = escalation.get_next_limits(step) or {}, claim.limits or {}
  return limits.mem == previous.mem and limits.time_limit == previous.time_limit
end

-- Call this when the step gets a new revision. `maximums` is its {mem, time_limit} or nil.
function escalation.set_maximums(step, maximums)
  step.escalation = maximums and { maximums = maximums, base_class = step.scheduling_class }
  if maximums then step.escalation.base_limits = escalation.get_next_limits(step) end
end

-- A later revision may have raised the base limit or lowered the maximum.
local function clamp_limit(state, limits, name)
  local base = state.base_limits[name]
  return base and math.max(base, math.min(limits[name] or 0, state.maximums[name] or 0))
end

-- Sets the step's requirements and scheduling class to those of its next task.
function escalation.update_requirements(step)
  local state, requirements = step.escalation, step.requirements
  if not state then return end
  local ordinal = escalated_tasks.find_next(step)
  local limits = ordinal and escalated_tasks.get_limits(step, ordinal) or {}
  requirements.resources.mem = clamp_limit(state, limits, "mem")
  requirements.time_limit = clamp_limit(state, limits, "time_limit")
  local class = state.base_class
  if ordinal then
    local suffix = string.format("+%d+%d", requirements.resources.mem or 0, requirements.time_limit or 0)
    class = class:gsub("^%S+ %S+ %S+", "%0" .. suffix)
  end
  -- The new requirements may fit on other nodes, so the startable tasks must be dispatched again.
  if class ~= step.scheduling_class then step.scheduling_class, step.startable_count = class, 0 end
end

-- Returns `mem`, or the memory of the step's largest usable node if that is less.
local function limit_to_largest_node(node, step, mem)
  local largest = node.capacity.mem
  if largest >= mem then return mem end
  for _, other in ipairs(db.list_nodes()) do
    if other.state == "up" and not placement.find_mismatch(other, step) then
      largest = math.max(largest, other.capacity.mem or 0)
    end
  end
  return math.min(mem, largest)
end

-- Raises the limit that the task exceeded under `claim`. Returns whether there was one that could be raised.
function escalation.raise_limit(node, step, claim, ordinal, attempt_number, outcome)
  local name = LIMIT_BY_OUTCOME[outcome]
  local maximum = name and step.escalation and step.escalation.maximums[name]
  local exceeded = maximum and (claim.limits or step.escalation.base_limits)[name]
  if not exceeded then return false end
  local raised = math.min(2 * exceeded, maximum)
  if name == "mem" then
    -- A task that fits on no node, or exceeds its owner's whole quota, would wait forever.
    local quota = quotas.get_quota(step)
    raised = limit_to_largest_node(node, step, math.min(raised, quota and quota.mem or raised))
  end
  if raised <= exceeded then return false end
  local retry_counts = history.update_retry_counts(step, ordinal, attempt_number)
  retry_counts.limits = retry_counts.limits or {}
  retry_counts.limits[name], step.escalated_count = raised, step.escalated_count or 0
  return true
end

return escalation
