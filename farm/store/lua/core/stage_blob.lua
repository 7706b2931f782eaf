#!lua
-- Stores one chunk of a blob. The blob expires unless a job references it. Idempotent.
-- Redis rejects the call when it is out of memory.
-- Request: digest, offset. ARGV[3] is the chunk.
local db = require("core.db")

local key = "farm:blob:" .. db.request.digest
if redis.call("HEXISTS", "farm:blob_refcounts", db.request.digest) == 0 then
  if db.request.offset == 0 and redis.call("EXISTS", key) == 0 then
    redis.call("SET", key, ARGV[3])
  elseif redis.call("STRLEN", key) == db.request.offset then
    redis.call("APPEND", key, ARGV[3])
  end
  redis.call("EXPIRE", key, 3600)
end
return cmsgpack.pack({})
