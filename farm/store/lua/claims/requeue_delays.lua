-- A task that requests a requeue by its exit code first waits without a slot. Job scripts poll in this way.
-- Without the delay they would spin, accumulate records and starve the task that they are waiting for.
local db = require("core.db")
local work_list = require("core.work_list")
local steps = require("jobs.steps")
local readiness = require("dependencies.readiness")

local requeue_delays = {}

local KEY = "farm:requeue_delays"
local DELAY_MILLISECONDS = 3000

function requeue_delays.start(step, ordinal)
  redis.call("ZADD", KEY, db.monotonic + DELAY_MILLISECONDS, step.id .. " " .. ordinal)
end

-- Queues the tasks whose delay has ended, unless their dependencies have changed in the meantime.
function requeue_delays.process_expired()
  local changed_steps = {}
  for _, member in ipairs(redis.call("ZRANGE", KEY, 0, db.monotonic, "BYSCORE", "LIMIT", 0, 500)) do
    local step_id, ordinal = member:match("(%S+) (%d+)")
    local step = db.get_step(step_id)
    redis.call("ZREM", KEY, member)
    if step and not step.closed then
      readiness.evaluate_task(step, tonumber(ordinal))
      local has_budget = work_list.spend_budget(changed_steps[step] and 4 or 40)
      changed_steps[step] = true
      if not has_budget then break end
    end
  end
  for step in pairs(changed_steps) do steps.update_state(step) end
end

return requeue_delays
