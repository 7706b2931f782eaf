-- Attempt records, and the retry counts of tasks that have run more than once.
-- Records are appended to one list per page. Each element is a claim's header followed by its packed records
-- (farm/store/attempts.py defines the fields). Nothing is overwritten: a late report follows the "lost"
-- record that it corrects, and readers use the last record of each attempt.
local db = require("core.db")

local history = {}

local buffers
reset_per_call(function() buffers = {} end)

function history.add_record(claim, packed_record)
  buffers[claim] = buffers[claim] or {
    cmsgpack.pack({
      claim.kind, claim.node, claim.runner, claim.serial, claim.revision, claim.resources.cpus or 0,
      -- The two fields before the GPUs are for reused attempts. A nil would turn the array into a map.
      claim.claimed_at, claim.gpus and false, claim.gpus and false, claim.gpus, claim.gpu_share,
    }),
    key = claim.kind == "task"
      and "farm:attempts:" .. claim.step .. ":" .. math.floor(claim.first_ordinal / PAGE_SIZE)
      or "farm:hooks:" .. claim.job,
  }
  table.insert(buffers[claim], packed_record)
end

-- Adds a record that has only an outcome, for an attempt that its runner has not reported.
function history.add_outcome(claim, ordinal, attempt_number, outcome)
  history.add_record(claim, cmsgpack.pack({ ordinal, attempt_number, outcome }))
end

-- Returns nil for a task that has never been requeued or retried.
function history.get_retry_counts(step, ordinal)
  return step.has_retry_counts and db.get("farm:retry_counts:" .. step.id, ordinal) or nil
end

-- Raises the task's count of attempts to `attempt_count`. Returns its record, which the caller may modify.
function history.update_retry_counts(step, ordinal, attempt_count)
  local retry_counts = history.get_retry_counts(step, ordinal)
    or db.create("farm:retry_counts:" .. step.id, ordinal, { attempts = 0, failures = 0, losses = 0 })
  retry_counts.attempts, step.has_retry_counts = math.max(retry_counts.attempts, attempt_count), true
  db.mark_dirty(retry_counts)
  return retry_counts
end

function history.flush()
  for _, buffer in pairs(buffers) do redis.call("RPUSH", buffer.key, table.concat(buffer)) end
end

return history
