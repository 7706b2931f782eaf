#!lua flags=allow-oom
-- Cancels those of the given calls that are not claimed and have never started. Idempotent.
-- Request: step, token, ordinals.
-- Errors: not_found.
local db = require("core.db")
local transaction = require("core.transaction")
local tasks = require("jobs.tasks")
local steps = require("jobs.steps")
local history = require("claims.history")
local submitters = require("calls.submitters")

local step = submitters.get_request_step()
if not step then return db.pack_error("not_found") end

for _, ordinal in ipairs(db.request.ordinals) do
  local is_unclaimed = ordinal < step.total and tasks.get_code(step, ordinal):find("[qQ]")
  if is_unclaimed and not history.get_retry_counts(step, ordinal) then
    tasks.apply_transition(step, ordinal, "cancel")
  end
end
steps.update_state(step)
return transaction.commit({})
