-- Collects the changes that a script makes, and appends them as one entry to a capped stream.
local db = require("core.db")

local events = {}

local MAX_EVENT_ENTRIES, MAX_COMPLETION_ENTRIES = 10000, 1000
local entry
reset_per_call(function() entry = nil end)

-- `kind` and the fields of its `event`: "codes" {step id, first ordinal, task codes}, "views" {step id,
-- view}, "totals" {step id, task count} or "jobs" {job id, state}.
function events.add(kind, event)
  entry = entry or {}
  entry[kind] = entry[kind] or {}
  table.insert(entry[kind], event)
end

function events.flush()
  if not entry then return end
  -- Only a runner's request is attributed to its node. A heartbeat may expire the leases of any node.
  entry.node = db.request.runner and db.request.node
  redis.call("XADD", "farm:events", "MAXLEN", "~", MAX_EVENT_ENTRIES, "*", "e", cmsgpack.pack(entry))
end

-- Clients that wait for jobs block on this separate stream, so that they do not wake at every commit.
function events.wake_waiters(job)
  redis.call("XADD", "farm:job_completions", "MAXLEN", "~", MAX_COMPLETION_ENTRIES, "*", "job", job.id)
end

function events.get_last_id(stream_key)
  local last_entry = redis.call("XREVRANGE", stream_key, "+", "-", "COUNT", 1)[1]
  return last_entry and last_entry[1] or "0-0"
end

return events
