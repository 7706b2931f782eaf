-- Selects the work that a node starts next, and maintains the node's reservation.
local db = require("core.db")
local liveness = require("nodes.liveness")
local placement = require("scheduling.placement")
local available_nodes = require("scheduling.available_nodes")
local class_index = require("scheduling.class_index")
local dispatch = require("scheduling.dispatch")
local candidates = require("scheduling.candidates")
local loans = require("scheduling.loans")
local steps = require("jobs.steps")

local selection = {}

-- Returns a job whose node release must run on the node. A release needs no slot, and ignores a drain.
function selection.find_due_release(node)
  for id, state in pairs(node.hosted_jobs) do
    if state == "due" or state == "ready" and node.state == "stopping" and node.claim_count == 0 then
      local job = db.get_job(id)
      if job.release then return job end
    end
  end
end

local function select_without_loans(node)
  if not liveness.is_accepting(node) or available_nodes.get_load(node) >= 1 then return nil end
  local backoff = node.backoff
  if backoff and not (db.get_step(backoff.step) or {}).active_state then node.backoff = nil end
  class_index.update_ranks()
  local best_step, reserving_step = candidates.find_best(node)
  local reserved_step = placement.get_reserved_step(node)
  if node.reserved_step and not reserved_step then
    node.reserved_step = nil
    db.mark_dirty(node)
  end
  if reserved_step and placement.count_fitting(node, reserved_step) > 0
    and not steps.is_fenced(reserved_step) then
    return best_step and best_step.priority > reserved_step.priority and best_step or reserved_step
  end
  if reserving_step and candidates.outranks(reserving_step, best_step)
    and (not reserved_step or reserving_step.priority > reserved_step.priority) then
    node.reserved_step, reserving_step.reserved_nodes = reserving_step.id, reserving_step.reserved_nodes or {}
    reserving_step.reserved_nodes[node.name] = true
    db.mark_dirty(node)
    db.mark_dirty(reserving_step)
    -- Under the new reservation, only a step that can backfill may start.
    best_step = candidates.find_best(node)
  end
  return best_step
end

-- Returns the step that the node should run next, or nil. For a step that needs a loan, also returns how many
-- of its tasks can start.
function selection.select_step(node)
  local step = select_without_loans(node)
  if step or not db.farm.lender_count then return step end
  return loans.select_step(node, candidates.outranks)
end

-- The fast path of a claim: returns whether a runner may continue with the step of its previous `claim`
-- without a search. An unchanged index_version means that no step has been indexed that could outrank it.
function selection.may_keep_step(node, claim)
  local step = claim.kind == "task" and db.get_step(claim.step)
  return step and step.indexed_class and claim.index_version == db.farm.index_version
    and not node.reserved_step and not step.requirements.spread and liveness.is_accepting(node)
    and placement.count_allowed(step) > 0 and placement.count_fitting(node, step) > 0
    and not steps.is_fenced(step)
end

-- Sends dispatch messages to the node for the work that it could start and that no pending message covers.
-- With `ignore_group_queue`, messages on a group's queue do not count, since another node may receive them.
function selection.fill_node(node, ignore_group_queue)
  if not node.consuming then return end
  local queue = "node." .. node.name
  local job = selection.find_due_release(node)
  if job then return dispatch.send_messages(queue, job.id, 1 - dispatch.count_pending(queue)) end
  local step, loan_count = selection.select_step(node)
  if not step then return end
  local task_count = loan_count
    or math.min(placement.count_fitting(node, step), step.startable_count, (placement.count_allowed(step)))
  if step.requirements.spread or step.has_hooks and not db.get_job(step.job).hosts[node.name] then
    task_count = 1
  end
  local is_direct = ignore_group_queue or step.direct_dispatch or loan_count
  local pending_count =
    dispatch.count_pending(queue) + (is_direct and 0 or dispatch.count_pending(step.queue))
  dispatch.send_messages(queue, step.id, task_count - pending_count)
end

return selection
