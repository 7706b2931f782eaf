#!lua flags=allow-oom
-- Commits a runner's reports, closes its claim and opens its next one, in one round trip. Idempotent.
-- Request: node, runner, serial (of the new claim), claim_next (false to only commit), and optionally:
--   close_serial, reports: the claim to close, and its [{ordinal, outcome, packed record, result}];
--   task_duration: the measured microseconds per task;
--   batch_window: the microseconds in which the runner will start a batch's tasks; it releases the others;
--   log_offsets: job id -> current size of the runner's log for that job;
--   dispatch_message: {queue, step id, hops}, in the first request after the message arrived;
--   drain_reason: why the node must be drained;
--   account_rejection: why the node cannot run tasks as the owner of the claim that it closes;
--   instance: no claim is granted if another instance has registered the node's name since;
--   interpreter_age: "young" or "old", if the runner has an interpreter (see calls/interpreter_reuse.lua).
-- Reply: claim (absent if there is no work), lease (milliseconds), now (microseconds).
--   On a shared farm, owner and uid name the account for the claim.
--   A second element has the claim's specification, if it is small and the runner is unlikely to have it.
local db = require("core.db")
local transaction = require("core.transaction")
local jobs = require("jobs.jobs")
local claims = require("claims.claims")
local leases = require("claims.leases")
local rejected_accounts = require("nodes.rejected_accounts")
local class_index = require("scheduling.class_index")
local dispatch = require("scheduling.dispatch")
local batching = require("scheduling.batching")
local selection = require("scheduling.selection")
local interpreter_reuse = require("calls.interpreter_reuse")

local MAX_INLINE_SPEC_BYTES = 16384
local request = db.request
local node = db.get_node(request.node)
if not node then return cmsgpack.pack({}) end

local function build_reply(claim)
  local job = claim and db.farm.shared and db.get_job(claim.job) or {}
  return { claim = claim, lease = db.farm.lease, now = db.now_microseconds, owner = job.owner, uid = job.uid }
end

local previous = db.get_claim(node.name, request.runner)
local is_duplicate = previous and previous.serial == request.serial and request.claim_next
if is_duplicate and not previous.expired and not node.recalled[previous.runner] then
  -- The runner measures its lease from when it sent this duplicate.
  leases.extend(previous)
  return transaction.commit(build_reply(previous))
end
-- A request that timed out in the runner can still arrive, after the request that replaced it.
local serial_key = "farm:last_request_serial:" .. request.runner
local last_serial = previous and previous.serial - 1 or tonumber(redis.call("GET", serial_key)) or 0
if request.serial <= last_serial then return cmsgpack.pack({}) end

local has_quantum = false
local has_interpreter = request.interpreter_age and interpreter_reuse.keep_step_active(previous)
if previous and not db.get_job(previous.job) then
  db.delete(previous)
elseif previous then
  if request.account_rejection and previous.serial == request.close_serial then
    rejected_accounts.add(node, db.get_job(previous.job), request.account_rejection)
  end
  if previous.serial < (request.close_serial or 0) then
    -- The store was restored to a state with a claim that the runner had already closed.
    if not previous.expired then leases.expire(node, previous) end
  else
    claims.apply_reports(node, previous, previous.serial == request.close_serial and request.reports or {})
  end
  has_quantum = not claims.close(node, previous)
end
if request.drain_reason then
  node.drain_reason = node.drain_reason or request.drain_reason
  db.mark_dirty(node)
end
-- The reports may unblock dependent tasks, which this same request can then claim.
transaction.run_work()

local claim, step
local may_claim = request.claim_next and node.state ~= "removed"
  and (request.instance or node.instance) == node.instance
if has_interpreter then
  claim, step = interpreter_reuse.claim_next(node, previous, has_quantum, may_claim)
elseif may_claim then
  local job = selection.find_due_release(node)
  if job then
    claim = claims.claim_hook(node, job, "release")
  else
    step = has_quantum and selection.may_keep_step(node, previous) and db.get_step(previous.step)
      or selection.select_step(node)
    if step and not step.duration_estimate and previous and previous.step then
      batching.inherit_estimate(step, db.get_step(previous.step))
    end
    claim = step and claims.claim_tasks(node, step)
  end
end
if not claim then redis.call("SET", serial_key, request.serial, "EX", 3600) end

local message = request.dispatch_message
if message then
  dispatch.acknowledge_message(message[1])
  -- If the runner did not claim the step for which the message was sent, the message is forwarded.
  local message_step = message[2]:find("^%d+:%d+$") and db.get_step(message[2])
  if message_step and message_step ~= step then dispatch.offer_tasks(message_step, 0, message[3] + 1) end
end
local spread_step = step and step.requirements.spread and class_index.get_first_step(step.scheduling_class)
if spread_step then dispatch.offer_tasks(spread_step, 0, 0) end
if previous and (previous.farm_resources or db.farm.quotas or next(db.farm.owner_limits))
  and not (claim and claim.step == previous.step) then
  -- Other nodes may have been waiting for the farm-wide resources or the owner's quota that are now free.
  for _, name in ipairs(redis.call("ZRANGE", "farm:available_nodes", 0, 15)) do
    jobs.nodes_to_fill[db.get_node(name)] = true
  end
end
local reply = transaction.commit(build_reply(claim), node)
local spec_key = claim and (message or claim.first_ordinal == 0) and "farm:blob:" .. claim.spec
if spec_key and redis.call("STRLEN", spec_key) <= MAX_INLINE_SPEC_BYTES then
  return { reply, redis.call("GET", spec_key) }
end
return reply
