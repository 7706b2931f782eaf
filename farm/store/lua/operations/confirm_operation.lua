#!lua flags=allow-oom
-- Reports the progress of an operation and of the claims that it recalled.
-- Request: id, wait_for_exit (a claim counts until its cancelled task has ended, not only until its runner
--   has acknowledged the recall).
-- Reply: applied (every part is complete), task_count and job_count (affected), remaining_count (claims not
--   yet confirmed) and, for a sample of those, waiting (how many are on reachable nodes) and silent (the set
--   of the other nodes).
-- Errors: not_found.
local db = require("core.db")
local liveness = require("nodes.liveness")
local outcomes = require("claims.outcomes")

local request = db.request
local key = "farm:operation:" .. request.id
local operation = db.get(key, "operation")
if not operation then return db.pack_error("not_found") end

local function is_unconfirmed(node, claim)
  if node.recalled[claim.runner] then return true end
  local ordinal = request.wait_for_exit and claim.ordinals[1]
  return ordinal and outcomes.is_cancel_pending(db.get_step(claim.step), ordinal)
end

-- The interpreter of a cancelled step exits under a later, idle claim of the same runner.
local function has_exiting_interpreter(claim)
  return request.wait_for_exit and claim.idle_action and db.get_step(claim.step).closed
end

local silent, waiting_count = {}, 0
for _, member in ipairs(redis.call("SRANDMEMBER", key .. ":claims", 1000)) do
  local node_name, runner, serial = cmsgpack.unpack(member)
  local node, claim = db.get_node(node_name), db.get_claim(node_name, runner)
  local is_outstanding = claim and not claim.expired
    and (claim.serial == serial and is_unconfirmed(node, claim) or has_exiting_interpreter(claim))
  if not is_outstanding then
    redis.call("SREM", key .. ":claims", member)
  elseif liveness.is_silent(node) then
    silent[node_name] = true
  else
    waiting_count = waiting_count + 1
  end
end
return cmsgpack.pack({
  applied = operation.completed_parts == operation.part_count, task_count = operation.task_count,
  job_count = operation.job_count, waiting = waiting_count, silent = silent,
  remaining_count = redis.call("SCARD", key .. ":claims"),
})
