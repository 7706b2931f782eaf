-- Delivers the return values and exceptions of Python calls to their submitter, through one stream per step
-- with one entry per script. Only a call's final attempt has a result. An empty result tells the submitter to
-- read the cause from the attempt record.
--
-- Results are written even when the store is full, so step.uncollected_bytes applies backpressure: above
-- MAX_BUFFER_BYTES, the step starts no call until its submitter has read more. A silent submitter may be
-- dead, so its calls continue while the store has headroom. It may also be only suspended, so results are
-- dropped only once the step is abandoned, which lets the step end.
local db = require("core.db")
local space = require("core.space")
local tasks = require("jobs.tasks")

local call_results = {}

local MAX_BUFFER_BYTES = 64 * 2 ^ 20
-- A runner never stages a result of this size or less.
local MIN_STAGED_BYTES = 2 ^ 15

local entry_fields
reset_per_call(function() entry_fields = nil end)

function call_results.update_backpressure(step)
  local is_over_limit = (step.uncollected_bytes or 0) > MAX_BUFFER_BYTES and not step.abandoned
  step.result_buffer_full =
    is_over_limit and not (step.submitter_silent_since and space.has_headroom()) or nil
  db.mark_dirty(step)
end

-- `total_bytes` is cumulative over all that the submitter has read, so a duplicate request changes nothing.
function call_results.record_collection(step, total_bytes)
  local new_bytes = math.max(0, total_bytes - (step.collected_bytes or 0))
  local has_entries = redis.call("XLEN", "farm:call_results:" .. step.id) > 0
  step.collected_bytes = (step.collected_bytes or 0) + new_bytes
  step.uncollected_bytes = has_entries and math.max(0, (step.uncollected_bytes or 0) - new_bytes) or 0
  call_results.update_backpressure(step)
end

-- A runner stages a large result in the step's hash, and reports the name of that field in its place.
function call_results.discard_staged(step, ordinal, attempt_number)
  local field = string.format("%s%d=%d", step.call_token, ordinal, attempt_number)
  redis.call("HDEL", "farm:calls:" .. step.id, field)
end

-- Call this after the attempt's outcome has been applied to its task.
function call_results.add(step, ordinal, attempt_number, result)
  local code, size = tasks.get_code(step, ordinal), result and #result or 0
  local is_staged = result and result:sub(1, #step.call_token) == step.call_token
  if is_staged then size = redis.call("HSTRLEN", "farm:calls:" .. step.id, result) end
  local is_final = code == "s" or code == "f"
  if not is_final or step.abandoned and (step.uncollected_bytes or 0) + size > MAX_BUFFER_BYTES then
    result, size = nil, 0
  end
  -- A staged copy may exist without being reported, if the runner died after the write or lost its reply.
  if not result or not is_staged and size > MIN_STAGED_BYTES then
    call_results.discard_staged(step, ordinal, attempt_number)
  end
  if not is_final then return end
  step.uncollected_bytes = (step.uncollected_bytes or 0) + size
  -- The submitter reads with XREAD, which cannot check the store's identity, so each entry has the token.
  entry_fields = entry_fields or { "token", step.call_token }
  entry_fields[#entry_fields + 1] = ordinal
  entry_fields[#entry_fields + 1] = result or ""
end

function call_results.flush(step)
  if not entry_fields then return end
  redis.call("XADD", "farm:call_results:" .. step.id, "*", unpack(entry_fields))
  entry_fields = nil
  call_results.update_backpressure(step)
end

return call_results
