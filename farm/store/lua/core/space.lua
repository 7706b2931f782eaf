-- Admission control. New jobs are refused before the store is full, so that accepted jobs can finish.
-- The process that monitors the store's disk sets "farm:full" to a message while that disk is nearly full.
local space = {}

local MAX_MEMORY_FRACTION = 0.9

-- Returns used_memory and maxmemory, or nil if there is no limit or an ACL denies INFO. In the latter case,
-- Redis itself refuses new jobs at maxmemory.
local function read_memory_usage()
  local info = redis.pcall("INFO", "memory")
  local limit = type(info) == "string" and tonumber(info:match("\nmaxmemory:(%d+)")) or 0
  if limit > 0 then return tonumber(info:match("\nused_memory:(%d+)")), limit end
end

-- Returns whether less than half of a known memory limit is in use, and the disk is not full.
function space.has_headroom()
  local used, limit = read_memory_usage()
  return used ~= nil and used < limit / 2 and redis.call("EXISTS", "farm:full") == 0
end

-- Returns the message with which a job of `byte_count` bytes must be refused, or nil.
function space.find_shortage(byte_count)
  local disk_message = redis.call("GET", "farm:full")
  if disk_message then return disk_message end
  local used, limit = read_memory_usage()
  if not used or used + byte_count <= limit * MAX_MEMORY_FRACTION then return end
  return "its memory is nearly full. Delete ended jobs with `farm purge`, or raise Redis's maxmemory."
end

return space
