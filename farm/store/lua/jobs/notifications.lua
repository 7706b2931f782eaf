-- Adds a job's notifications to the outbox, atomically with the change that causes them.
-- The leading server delivers them (farm/server/notifications.py). An entry has its own copy of the target,
-- so that it survives a purge of the job.
local db = require("core.db")

local notifications = {}

local function is_subscribed(subscription, event, state)
  if event == "start" then return subscription.events.start end
  return subscription.events["end"] or subscription.events.fail and state ~= "succeeded"
end

-- `event` is "start", "end" or "canary", for a failed canary, after which the job needs its user to end.
function notifications.add(job, event)
  local subscription = job.has_subscription and db.get("farm:subscriptions", job.id)
  if not (subscription and is_subscribed(subscription, event, job.state)) then return end
  for _, target in ipairs(subscription.targets) do
    local notification = {
      job = job.id, name = job.name, event = event, state = job.state, target = target, created_at = db.now,
    }
    redis.call("ZADD", "farm:notification_outbox", db.now, cmsgpack.pack(notification))
  end
end

-- Call this when the job's state has changed. A job starts once, and ends again after each retry.
function notifications.handle_state_change(job)
  if job.started_at and not job.is_start_notified then
    job.is_start_notified = true
    notifications.add(job, "start")
  end
  if job.ended_at then notifications.add(job, "end") end
end

return notifications
