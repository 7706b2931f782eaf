#!lua flags=allow-oom
-- Elects a server as the leader or extends its term. For the leader, it also does the farm's timed work.
-- Request: instance (the server's random id), term (in milliseconds; 0 resigns).
-- Reply: is_leader, lease, drains_backlog (the server should repeat the call to drain the work list).
local db = require("core.db")
local timed_work = require("core.timed_work")
local transaction = require("core.transaction")

local request, farm = db.request, db.farm
local leader = redis.call("GET", "farm:leader")
if leader == request.instance and request.term == 0 then redis.call("DEL", "farm:leader") end
if leader and leader ~= request.instance or request.term == 0 then
  return cmsgpack.pack({ is_leader = false, lease = farm.lease })
end

redis.call("SET", "farm:leader", request.instance, "PX", request.term)
timed_work.record_contact()
local drains_backlog = timed_work.run("")
return transaction.commit({ is_leader = true, lease = farm.lease, drains_backlog = drains_backlog })
