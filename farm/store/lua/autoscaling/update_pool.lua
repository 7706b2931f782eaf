#!lua flags=allow-oom
-- Writes one field of a pool. Idempotent. The hash farm:pools has the fields "options NAME", "mode NAME" and
-- "state NAME". Only the leader may write the state, so a former leader cannot record a new allocation.
-- Request: name, value, and action: "add", "set_mode", "set_state" or "delete" (the last two with instance).
-- Reply: rejection ("exists", "missing", "removing" or "not_leader"), if nothing was written.
local db = require("core.db")

local request, key = db.request, "farm:pools"
local options_field, mode_field = "options " .. request.name, "mode " .. request.name
local state_field = "state " .. request.name

local function is_removing(mode)
  return mode and (mode:match("^removing") or mode:match("^evicting"))
end

local function apply_request()
  local options, mode = unpack(redis.call("HMGET", key, options_field, mode_field))
  if request.action == "add" then
    if is_removing(mode) then return "removing" end
    if options and options ~= request.value then return "exists" end
    redis.call("HSET", key, options_field, request.value)
  elseif not options then
    return "missing"
  elseif request.action == "set_mode" then
    if is_removing(mode) and not is_removing(request.value) then return "removing" end
    redis.call("HSET", key, mode_field, request.value)
  elseif redis.call("GET", "farm:leader") ~= request.instance then
    return "not_leader"
  elseif request.action == "set_state" then
    redis.call("HSET", key, state_field, request.value)
  else
    redis.call("HDEL", key, options_field, mode_field, state_field)
  end
end

return cmsgpack.pack({ rejection = apply_request() })
