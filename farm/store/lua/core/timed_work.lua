-- The work that becomes due with time: begin times, requeue delays, lease expiry, silent submitters and the
-- work list. Every node's heartbeat does it, and so does the tick of the leading server.
local db = require("core.db")
local work_list = require("core.work_list")
local transaction = require("core.transaction")
local steps = require("jobs.steps")
local leases = require("claims.leases")
local requeue_delays = require("claims.requeue_delays")
local membership = require("nodes.membership")
local submitters = require("calls.submitters")

local timed_work = {}

local call = redis.call

-- A gap in all heartbeats and ticks may be an outage of the store, so every lease restarts after it.
function timed_work.record_contact()
  local farm = db.farm
  if db.monotonic - farm.last_heartbeat_at > math.min(5000, farm.lease / 2) then
    farm.reachable_since = db.monotonic
  end
  farm.last_heartbeat_at = db.monotonic
  db.mark_dirty(farm)
end

local function process_begin_timers()
  for _, step_id in ipairs(call("ZRANGE", "farm:begin_timers", 0, db.now, "BYSCORE", "LIMIT", 0, 150)) do
    local step = db.get_step(step_id)
    call("ZREM", "farm:begin_timers", step_id)
    if step then
      step.begin_at = nil
      steps.update_state(step)
    end
    work_list.spend_budget(40)
  end
end

local function expire_leases()
  for _, name in ipairs(call("ZRANGE", "farm:node_heartbeats", 0, db.monotonic - db.farm.lease, "BYSCORE")) do
    local other = db.get_node(name)
    if leases.is_overdue(other) then
      local previous_count = other.claim_count
      membership.expire_claims(other)
      if other.claim_count == 0 and not next(other.hosted_jobs) then
        call("ZREM", "farm:node_heartbeats", name)
      end
      if not work_list.spend_budget(1 + 40 * (previous_count - other.claim_count)) then break end
    end
  end
end

-- Returns true if `caller`, a node's name or "" for the server, should call again to drain the work list.
function timed_work.run(caller)
  process_begin_timers()
  requeue_delays.process_expired()
  expire_leases()
  submitters.process_silent()
  -- Only one caller at a time drains the work list. Otherwise every request would queue behind all of them.
  local farm = db.farm
  local drains_backlog = farm.backlog
    and (farm.backlog_node == caller or db.monotonic > (farm.backlog_node_until or 0))
  if drains_backlog then farm.backlog_node, farm.backlog_node_until = caller, db.monotonic + 1000 end
  transaction.run_work(drains_backlog)
  return drains_backlog or nil
end

return timed_work
