#!lua flags=allow-oom
-- Stages parts of a selection and, with the last of them, starts the operation. From then on, no selected
-- step starts a task until the operation has finished with it. Idempotent.
-- Request: id, first_part (the number of the first part sent), parts (see operations.lua), revision (of the
--   configuration that was applied to new scheduling options), and in the last call
--   operation {action, states, signal, begin_at}.
-- Errors: stale_config, staging_expired (the earlier parts have expired).
local db = require("core.db")
local work_list = require("core.work_list")
local transaction = require("core.transaction")

local request = db.request
local key = "farm:operation:" .. request.id
if db.get(key, "operation") then return transaction.commit({ work_deferred = true }) end
if request.revision and request.revision ~= db.farm.revision then return db.pack_error("stale_config") end
if request.first_part > 0 and redis.call("HEXISTS", key, request.first_part - 1) == 0 then
  return db.pack_error("staging_expired")
end

for index, part in ipairs(request.parts) do
  redis.call("HSET", key, request.first_part + index - 1, cmsgpack.pack(part), part.step, 1)
end
local operation = request.operation
if not operation then
  redis.call("EXPIRE", key, 3600)
  return cmsgpack.pack({})
end

redis.call("PERSIST", key)
operation.part_count = request.first_part + #request.parts
operation.completed_parts, operation.task_count, operation.job_count = 0, 0, 0
db.create(key, "operation", operation)
table.insert(db.farm.fences, request.id)
db.mark_dirty(db.farm)
work_list.push({ kind = "apply_operation", id = request.id })
-- Operations take effect in the order of their start, so one that is in the backlog runs first.
if db.farm.fences[2] then transaction.run_work(true) end
return transaction.commit({})
