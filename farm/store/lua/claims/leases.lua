-- A claim is valid until its lease expires. The runner renews the lease while its task runs.
local db = require("core.db")
local jobs = require("jobs.jobs")
local steps = require("jobs.steps")
local history = require("claims.history")
local allocations = require("claims.allocations")
local outcomes = require("claims.outcomes")
local claims = require("claims.claims")

local leases = {}

-- Returns whether the claim must not expire by itself. A cancelled or --no-rerun task would get a final state
-- although its process may still be alive, so it stays unknown until its node reports or is removed.
function leases.needs_confirmation(claim)
  local step = claim.kind == "task" and db.get_step(claim.step)
  if not step then return false end
  for _, ordinal in ipairs(claim.ordinals) do
    if step.no_rerun or outcomes.is_cancel_pending(step, ordinal) then return true end
  end
  return false
end

-- Records the claim's tasks as lost and frees its allocation. The record remains, to accept a late report.
function leases.expire(node, claim)
  local step = claim.step and db.get_step(claim.step)
  for index, ordinal in ipairs(claim.ordinals) do
    local attempt_number = claims.get_attempt_number(claim, index)
    history.add_outcome(claim, ordinal, attempt_number, "lost")
    if claim.kind == "task" then
      -- Any stored result belongs to an earlier attempt.
      redis.call("HDEL", "farm:results:" .. step.id, ordinal)
      outcomes.apply_to_task(node, step, ordinal, attempt_number, "lost")
    else
      outcomes.apply_to_hook(node, claim, "lost")
    end
  end
  allocations.free(claim, node)
  claim.expired = true
  db.mark_dirty(claim)
  jobs.recall_claim(claim)
  if step then steps.update_state(step) end
end

-- A shorter `lease` setting never shortens a granted lease, because the runner may not know of the change.
function leases.extend(claim)
  claim.expires_at = math.max(claim.expires_at, db.monotonic + db.farm.lease)
  db.mark_dirty(claim)
end

-- Returns whether the node has sent no heartbeat for a whole lease while the store was reachable.
-- If `claim` is given, its own lease must have ended too.
function leases.is_overdue(node, claim)
  if claim and db.monotonic <= claim.expires_at then return false end
  return db.monotonic - math.max(node.last_heartbeat_at, db.farm.reachable_since) > db.farm.lease
end

return leases
