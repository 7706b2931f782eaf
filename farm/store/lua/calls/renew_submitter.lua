#!lua flags=allow-oom
-- Records that a step's submitter is alive, and deletes the data that it no longer needs. Idempotent.
-- Request: step, token, accepts_calls (more calls may come), obsolete_fields (of the step's hash),
--   read_position (the id of the last result entry that it has read), collected_bytes (the size of all
--   results up to there), done (it has read every result).
-- Reply: lease (milliseconds).
-- Errors: not_found.
local db = require("core.db")
local transaction = require("core.transaction")
local steps = require("jobs.steps")
local call_results = require("calls.call_results")
local submitters = require("calls.submitters")

local call, request, step = redis.call, db.request, submitters.get_request_step()
if not step then return db.pack_error("not_found") end

local calls_key, results_key = "farm:calls:" .. step.id, "farm:call_results:" .. step.id
if request.done then
  call("UNLINK", calls_key, results_key)
else
  if request.obsolete_fields[1] then call("HDEL", calls_key, unpack(request.obsolete_fields)) end
  call("XTRIM", results_key, "MINID", request.read_position)
  call("XDEL", results_key, request.read_position)
end
local buffer_was_full = step.result_buffer_full
call_results.record_collection(step, request.collected_bytes or 0)
if request.done then submitters.abandon_step(step) else submitters.record_renewal(step) end
if not request.accepts_calls and step.accepts_calls then
  submitters.close_step(step)
elseif request.accepts_calls and not steps.is_final_view(step.view) then
  submitters.open_step(step)
end
if buffer_was_full and not step.result_buffer_full then submitters.wake_interpreters(step, math.huge) end
steps.update_state(step)
return transaction.commit({ lease = db.farm.lease })
