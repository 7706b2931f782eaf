#!lua
-- Appends queued tasks to a step of calls. Idempotent. Redis rejects the call when it is out of memory.
-- Request: step, token, first_ordinal, count, staged_field (one of the large values that were written to the
--   step's hash beforehand). ARGV[3...] are fields and values for that hash (see farm/store/calls.py).
-- Reply: added (the request is a duplicate).
-- Errors: not_found, job_closed (detail: the step's view), store_full (detail: the message).
local db = require("core.db")
local events = require("core.events")
local transaction = require("core.transaction")
local steps = require("jobs.steps")
local dispatch = require("scheduling.dispatch")
local submitters = require("calls.submitters")

local request, step = db.request, submitters.get_request_step()
local early_reply = submitters.check_new_calls(step, 0)
if early_reply then return early_reply end
local key = "farm:calls:" .. step.id
if request.staged_field and redis.call("HEXISTS", key, request.staged_field) == 0 then
  return db.pack_error("not_found")
end

redis.call("HSET", key, unpack(ARGV, 3))
submitters.open_step(step)
step.total = step.total + request.count
db.increment(step.counts, "q", request.count)
events.add("totals", { step.id, step.total })
-- A call that an idle interpreter will take needs no dispatch message, which would start a new interpreter.
if step.view == "open" then dispatch.offer_tasks(step, -submitters.wake_interpreters(step, request.count)) end
steps.update_state(step)
return transaction.commit({})
