#!lua flags=allow-oom
-- Records that a running task has submitted jobs or is waiting for jobs (see loans.lua). Idempotent.
-- A request from a task that has no claim is ignored.
-- Request: node, runner, children (job ids), waiting, owner (optional: ignore the request unless the task
--   belongs to this user).
local db = require("core.db")
local transaction = require("core.transaction")
local jobs = require("jobs.jobs")
local loans = require("scheduling.loans")

-- Milliseconds for which a report is valid. A waiting process repeats it, and a killed one does not.
local WAIT_TIMEOUT = 5000

local request = db.request
local claim = db.get_claim(request.node, request.runner)
if not claim or claim.expired or not claim.step then return cmsgpack.pack({}) end
if request.owner and db.get_job(claim.job).owner ~= request.owner then return cmsgpack.pack({}) end

claim.nesting_depth = claim.nesting_depth or db.get_job(claim.job).nesting_depth or 0
for _, id in ipairs(request.children) do
  local job = db.get_job(id)
  if job and not job.ended_at and id ~= claim.job then loans.add_child(claim, job) end
end
if request.waiting then
  -- The reply to the runner's lease renewal tells it to sample the task's CPU use.
  if (claim.wait_expires_at or 0) <= db.monotonic then jobs.recall_claim(claim) end
  claim.wait_expires_at = db.monotonic + WAIT_TIMEOUT
end
db.mark_dirty(claim)
return transaction.commit({}, claim.lending and db.get_node(claim.node))
