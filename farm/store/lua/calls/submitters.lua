-- A step of Python calls starts empty, and accepts calls for as long as its submitter renews it.
-- step.call_token identifies the submitter. "farm:submitters" scores each step by the time of its last
-- renewal or, once the submitter is silent, of the last check.
local db = require("core.db")
local space = require("core.space")
local work_list = require("core.work_list")
local jobs = require("jobs.jobs")
local steps = require("jobs.steps")
local call_results = require("calls.call_results")

local submitters = {}

-- Returns the request's step, or nil if it was purged or its id now belongs to another job.
function submitters.get_request_step()
  local step = db.get_step(db.request.step)
  return step and step.call_token == db.request.token and step or nil
end

-- Returns nil if the request's calls may be added. Otherwise returns the packed reply: an error or, for a
-- duplicate request, `added`.
function submitters.check_new_calls(step, byte_count)
  if not step or db.request.first_ordinal > step.total then return db.pack_error("not_found") end
  if db.request.first_ordinal < step.total then return cmsgpack.pack({ added = true }) end
  if steps.is_final_view(step.view) then return db.pack_error("job_closed", step.view) end
  local shortage = space.find_shortage(byte_count)
  return shortage and db.pack_error("store_full", shortage)
end

function submitters.record_renewal(step)
  redis.call("ZADD", "farm:submitters", db.monotonic, step.id)
  step.submitter_silent_since, step.abandoned = nil, nil
  call_results.update_backpressure(step)
end

-- Records that nobody will read the step's results, so that they no longer delay its calls.
function submitters.abandon_step(step)
  redis.call("ZREM", "farm:submitters", step.id)
  step.abandoned = true
  call_results.update_backpressure(step)
end

function submitters.open_step(step)
  if not step.accepts_calls then
    redis.call("PERSIST", "farm:calls:" .. step.id)
    redis.call("PERSIST", "farm:call_results:" .. step.id)
  end
  step.accepts_calls = true
  submitters.record_renewal(step)
end

-- Recalls up to `max_count` idle claims whose interpreters are waiting for calls. Returns how many.
function submitters.wake_interpreters(step, max_count)
  local woken_count = 0
  for _, claim in ipairs(step.has_idle_claims and db.list_job_claims(step.job) or {}) do
    if claim.idle_action == "stay" and not db.get_node(claim.node).recalled[claim.runner] then
      if woken_count == max_count then return woken_count end
      jobs.recall_claim(claim)
      woken_count = woken_count + 1
    end
  end
  step.has_idle_claims = nil
  return woken_count
end

function submitters.close_step(step)
  -- A cancelled step keeps accepts_calls, which makes it count as cancelled even if all its calls had ended.
  if not step.closed then step.accepts_calls = nil end
  submitters.wake_interpreters(step, math.huge)
end

-- Closes the steps whose submitters have been silent for a lease. Calls that were already added still run.
-- Each step is checked again after every lease, because space for its results may have become free.
function submitters.process_silent()
  local cutoff = db.monotonic - db.farm.lease
  if db.farm.reachable_since > cutoff then return end
  for _, step_id in ipairs(redis.call("ZRANGE", "farm:submitters", 0, cutoff, "BYSCORE", "LIMIT", 0, 50)) do
    local step = db.get_step(step_id)
    if step then
      step.submitter_silent_since = step.submitter_silent_since or db.monotonic
      if step.active_state and db.monotonic - step.submitter_silent_since < steps.RESULT_TTL * 1000 then
        redis.call("ZADD", "farm:submitters", db.monotonic, step_id)
        call_results.update_backpressure(step)
      else
        submitters.abandon_step(step)
      end
      submitters.close_step(step)
      steps.update_state(step)
    else
      redis.call("ZREM", "farm:submitters", step_id)
    end
    work_list.spend_budget(40)
  end
end

return submitters
