#!lua flags=no-writes
-- Evaluates the placement rules for a step on every node, for `farm why`.
-- Request: step (id).
-- Reply: step (its record), limit and detail (from placement.count_allowed), capacity and used (farm-wide
--   resources), nodes: [{node (its record), eligible (it could ever run the step), reason, detail,
--   reserved_for}]. A reason comes from placement.lua, or is "closed", "spread" or "free".
--   limit may also be "quota_waiter", with the job for which the quota is kept as detail.
--   competitor: {job, owner, priority, reason ("priority" or "fair_share")} of a step that is served first.
-- Errors: not_found.
local db = require("core.db")
local liveness = require("nodes.liveness")
local placement = require("scheduling.placement")
local available_nodes = require("scheduling.available_nodes")
local competitors = require("scheduling.competitors")
local fair_share = require("scheduling.fair_share")

local step = db.get_step(db.request.step)
if not step then return db.pack_error("not_found", db.request.step) end

local decisions, busy_nodes = {}, {}
for _, node in ipairs(db.list_nodes()) do
  local reason, detail = placement.find_mismatch(node, step)
  local eligible = not reason
  if eligible and not (liveness.is_accepting(node) and node.consuming) then
    reason = "closed"
  elseif eligible then
    local fitting_count
    fitting_count, reason, detail = placement.count_fitting(node, step)
    if fitting_count > 0 then reason = available_nodes.has_better_node(node, step) and "spread" or "free" end
  end
  if reason == "busy" then busy_nodes[#busy_nodes + 1] = node end
  local preemption = placement.get_preemption(node)
  if reason == "busy" and preemption and preemption.scheduling_class == step.scheduling_class then
    reason = "preempted"
  end
  local reserved_step = placement.get_reserved_step(node)
  node.silent = liveness.is_silent(node)
  decisions[#decisions + 1] = {
    node = node, reason = reason, detail = detail, eligible = eligible,
    reserved_for = reserved_step and reserved_step.id,
  }
end
local _, limit, detail = placement.count_allowed(step)
local waiter = not limit and db.farm.quotas and competitors.find_quota_waiter(step)
if waiter then limit, detail = "quota_waiter", waiter.job end

local other, competitor = step.indexed_class and competitors.find_competitor(step, busy_nodes), nil
if other and (other.priority > step.priority
  or fair_share.get_usage(other.owner) < fair_share.get_usage(step.owner)) then
  competitor = {
    job = other.job, owner = other.owner, priority = other.priority,
    reason = other.priority > step.priority and "priority" or "fair_share",
  }
end
return cmsgpack.pack({
  step = step, nodes = decisions, limit = limit, detail = detail, competitor = competitor,
  capacity = db.farm.capacity, used = db.farm.used,
})
