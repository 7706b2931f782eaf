#!lua flags=allow-oom
-- Begins a migration unless a node may be running tasks.
-- ARGV[1]: {format, fenced_format, farm_field, fenced_farm_field, claim_count_field, heartbeat_field,
-- dead_nodes (name -> the last heartbeat of a node that holds claims but has been found to be dead)}.
-- Returns 0 if a node may be running tasks, and 1 once the store no longer has `format`.
local request = cmsgpack.unpack(ARGV[1])
if tonumber(redis.call("HGET", "farm:meta", "format")) ~= request.format then return 1 end

for _, packed in ipairs(redis.call("HVALS", "farm:nodes")) do
  local node = cmsgpack.unpack(packed)
  local is_dead = request.dead_nodes[node.name] == node[request.heartbeat_field]
  if node[request.claim_count_field] > 0 and not is_dead then return 0 end
end

local farm = redis.call("HGET", "farm:meta", request.farm_field)
redis.call("HSET", "farm:meta", "format", request.fenced_format, request.fenced_farm_field, farm)
redis.call("HDEL", "farm:meta", request.farm_field)
return 1
