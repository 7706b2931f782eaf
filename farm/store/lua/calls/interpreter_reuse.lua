-- Reuses a runner's Python interpreter across claims of one step.
-- The interpreter lives only while its runner holds a claim of that step. Allocations, leases and recovery
-- therefore cover it, and the job cannot end before it exits. With no call to run, the runner gets an idle
-- claim, which has no task. Its idle_action is "stay", to wait for calls, or "leave", to exit.
local db = require("core.db")
local steps = require("jobs.steps")
local liveness = require("nodes.liveness")
local allocations = require("claims.allocations")
local claims = require("claims.claims")
local leases = require("claims.leases")
local escalation = require("scheduling.escalation")
local placement = require("scheduling.placement")
local selection = require("scheduling.selection")

local interpreter_reuse = {}

-- Keeps the step of `previous` from ending between that claim and the next. Returns the step, or nil.
function interpreter_reuse.keep_step_active(previous)
  if previous and previous.kind == "task" and not previous.expired and db.get_job(previous.job) then
    steps.between_claims = db.get_step(previous.step)
  end
  return steps.between_claims
end

local function select_next_step(node, previous, step, has_quantum)
  local best_step = has_quantum and selection.may_keep_step(node, previous) and step
    or selection.select_step(node)
  if best_step and best_step ~= step and db.request.interpreter_age == "young"
    and best_step.priority <= step.priority then
    -- A new interpreter yields only to a higher priority. Otherwise startups would consume every quantum.
    previous.index_version = db.farm.index_version
    if selection.may_keep_step(node, previous) then return step end
  end
  return best_step
end

local function create_idle_claim(node, previous)
  local claim = db.create("farm:claims:" .. node.name, previous.runner, {})
  for name, value in pairs(previous) do claim[name] = value end
  claim.serial, claim.claimed_at = db.request.serial, db.now_microseconds
  claim.ordinals, claim.attempt_numbers, claim.expired = {}, nil, nil
  leases.extend(claim)
  allocations.reacquire(claim, node)
  return claim
end

-- Returns the claim that follows the closed claim `previous`. It always belongs to the same step, which is
-- returned too unless the claim is idle.
function interpreter_reuse.claim_next(node, previous, has_quantum, may_claim)
  local step = steps.between_claims
  steps.between_claims = nil
  local is_reusable =
    may_claim and previous.revision == step.revision and not selection.find_due_release(node)
    and escalation.has_same_limits(step, previous)
  local best_step = is_reusable and select_next_step(node, previous, step, has_quantum)
  if best_step == step then
    local claim = claims.claim_tasks(node, step)
    if claim.gpus then
      -- The interpreter's visible GPUs were fixed when it started.
      allocations.free(claim, node)
      claim.gpus = previous.gpus
      allocations.reacquire(claim, node)
    end
    return claim, step
  end
  local claim = create_idle_claim(node, previous)
  local blocks_other_work = node.reserved_step or best_step and (
    step.counts.q or placement.count_fitting(node, best_step) == 0 or placement.count_allowed(best_step) == 0
  )
  local should_stay = is_reusable and not blocks_other_work and liveness.is_accepting(node)
    and (steps.expects_calls(step) or step.result_buffer_full and step.view == "open" and step.counts.q)
  claim.idle_action = should_stay and "stay" or "leave"
  if should_stay then step.has_idle_claims = true end
  steps.update_state(step)
  return claim
end

return interpreter_reuse
