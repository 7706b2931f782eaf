#!lua flags=allow-oom
-- Applies a batch of a migration's commands atomically.
-- ARGV[1]: {fenced_format, commands}. Each command's first argument is its key.
-- Returns 0 and writes nothing if another process has completed the migration: the batch is then stale.
local request = cmsgpack.unpack(ARGV[1])
if tonumber(redis.call("HGET", "farm:meta", "format")) ~= request.fenced_format then return 0 end

for _, command in ipairs(request.commands) do
  -- Since it was read, the key may have expired, or another process may have renamed it.
  if redis.call("EXISTS", command[2]) == 1 then redis.call(unpack(command)) end
end
return 1
