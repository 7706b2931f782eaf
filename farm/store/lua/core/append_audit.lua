#!lua flags=allow-oom
-- Appends to the audit log, also when memory is full, since cancelling and purging must work then.
-- Request: record (opaque), user, cancelled_jobs and purged_jobs (ids). A repeated request is logged twice.
local db = require("core.db")

local MAX_ENTRIES = 200000

local request = db.request
redis.call("XADD", "farm:audit", "MAXLEN", "~", MAX_ENTRIES, "*", "record", request.record)
local cancellation = cmsgpack.pack({ user = request.user, at = db.now })
for _, id in ipairs(request.cancelled_jobs) do redis.call("HSET", "farm:cancellations", id, cancellation) end
for _, id in ipairs(request.purged_jobs) do redis.call("HDEL", "farm:cancellations", id) end
return cmsgpack.pack({})
