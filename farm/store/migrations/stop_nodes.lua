#!lua flags=allow-oom
-- Tells the nodes of an older format to claim nothing more, and to exit once their tasks have ended.
-- ARGV[1]: {format}. Nothing is written to a store of another format.
if tonumber(redis.call("HGET", "farm:meta", "format")) ~= cmsgpack.unpack(ARGV[1]).format then return 0 end

for _, packed in ipairs(redis.call("HVALS", "farm:nodes")) do
  local node = cmsgpack.unpack(packed)
  if node.state == "up" then
    node.state = "stopping"
    redis.call("HSET", "farm:nodes", node.name, cmsgpack.pack(node))
  end
end
return 1
