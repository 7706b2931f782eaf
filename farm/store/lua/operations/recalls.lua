-- Applies an operation to claimed tasks. Their claims are recalled, and confirm_operation waits until each
-- runner has responded. A requeue or a signal is stored in the claim until the runner renews its lease.
local db = require("core.db")
local work_list = require("core.work_list")
local tasks = require("jobs.tasks")
local jobs = require("jobs.jobs")
local outcomes = require("claims.outcomes")

local recalls = {}

local CHUNK_SIZE = 100

local function ranges_contain(ranges, ordinal)
  for index = 1, #ranges, 2 do
    if ranges[index] <= ordinal and ordinal < ranges[index + 1] then return true end
  end
  return false
end

-- Each of the next five functions returns whether the claim must be recalled.

-- Stores the operation's signal or requeue request in the claim, if its running task is selected.
local function attach_request(operation, part, step, claim, progress)
  local ordinal = claim.kind == "task" and claim.step == step.id and claim.ordinals[1]
  local signal = operation.signal
  if not ordinal or part.ranges and not ranges_contain(part.ranges, ordinal) then return false end
  if signal then
    claim.signals = claim.signals or {}
    table.insert(claim.signals, { ordinal = ordinal, number = signal.number, only = signal.only })
  else
    claim.requeue_ordinal = ordinal
  end
  db.mark_dirty(claim)
  progress.task_count = progress.task_count + 1
  return true
end

-- The claim could still start or run a task that has been cancelled or held.
local function has_affected_task(operation, _, step, claim)
  local is_affected = step.call_token and step.closed and claim.kind == "task"
    or claim.kind == "prepare" and claim.step == step.id and db.get_job(step.job).cancelled
  for _, ordinal in ipairs(claim.kind == "task" and claim.step == step.id and claim.ordinals or {}) do
    local is_held = step.held or tasks.get_code(step, ordinal):find("[BR]")
    is_affected = is_affected or outcomes.is_cancel_pending(step, ordinal)
      or operation.action == "hold" and is_held
  end
  return is_affected
end

-- The claim has batched tasks, which users see as queued but which would start with the old options.
local function has_batched_task(_, _, step, claim)
  return claim.step == step.id and claim.ordinals[2] ~= nil
end

-- Raises the time limit of the claim's running task to operation.time_limit, if that task is selected.
local function extend_time_limit(operation, part, step, claim, progress)
  local ordinal = claim.kind == "task" and claim.step == step.id and claim.ordinals[1]
  if not (ordinal and claim.deadline) or part.ranges and not ranges_contain(part.ranges, ordinal) then
    return false
  end
  local deadline = db.monotonic - db.now + math.floor(claim.claimed_at / 1000) + operation.time_limit
  if deadline <= claim.deadline then return false end
  claim.deadline, claim.extension = deadline, { ordinal = ordinal, time_limit = operation.time_limit }
  db.mark_dirty(claim)
  progress.task_count = progress.task_count + 1
  return true
end

local function alter_claim(operation, part, step, claim, progress)
  return operation.time_limit and extend_time_limit(operation, part, step, claim, progress)
    or part.scheduling and has_batched_task(operation, part, step, claim)
end

function recalls.affects_only_claims(operation)
  return operation.action == "requeue" or operation.action == "signal"
end

local function select_claim_check(operation, part)
  if recalls.affects_only_claims(operation) then
    return (not operation.states or operation.states.running) and attach_request
  end
  if part.scheduling or operation.time_limit then return alter_claim end
  return part.is_last and (operation.action == "cancel" or operation.action == "hold") and has_affected_task
end

-- Checks a snapshot of the job's claims, within the budget, and returns whether all have been checked.
-- The step is fenced, so it gets no new claim after the snapshot. `key` is the operation's hash.
function recalls.recall_claims(operation, part, step, progress, key)
  local check_claim = step.claim_count > 0 and select_claim_check(operation, part)
  if not check_claim then return true end
  local unchecked_key = key .. ":unchecked_claims"
  if not progress.claims_listed then redis.call("SUNIONSTORE", unchecked_key, "farm:running:" .. step.job) end
  progress.claims_listed = true
  repeat
    local holders = redis.call("SPOP", unchecked_key, CHUNK_SIZE)
    for _, claim in ipairs(db.load_claims(holders, step.job)) do
      if check_claim(operation, part, step, claim, progress) then
        jobs.recall_claim(claim)
        redis.call("SADD", key .. ":claims", cmsgpack.pack(claim.node, claim.runner, claim.serial))
        work_list.spend_budget(4)
      end
    end
    local has_budget = work_list.spend_budget(4 * #holders)
    if #holders < CHUNK_SIZE then return true end
  until not has_budget
  return false
end

return recalls
