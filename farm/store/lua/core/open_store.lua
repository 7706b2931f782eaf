#!lua flags=allow-oom
-- Returns the store's identity and configuration. Creates the store if Redis holds none.
-- Request: identity and initial_settings, which are used only for a new store.
-- Reply: format, identity, revision, config, shared. For a store of another format, only format, and nothing
--   is written.
local format = tonumber(redis.call("HGET", "farm:meta", "format"))
if format and format ~= FORMAT then return cmsgpack.pack({ format = format }) end

local db = require("core.db")

local farm = db.get("farm:meta", "state")
if not farm then
  farm = db.request.initial_settings
  farm.identity, farm.last_heartbeat_at, farm.reachable_since = db.request.identity, db.now, db.now
  farm.last_job_id, farm.revision, farm.round_robin_index = 0, 0, 0
  farm.dispatch_count, farm.index_version, farm.purge_count = 0, 0, 0
  farm.used, farm.fences = {}, {}
  redis.call("HSET", "farm:meta", "format", FORMAT, "state", cmsgpack.pack(farm))
end
local config = redis.call("HGET", "farm:meta", "config") or nil
return cmsgpack.pack({
  format = FORMAT, identity = farm.identity, revision = farm.revision, config = config, shared = farm.shared,
})
