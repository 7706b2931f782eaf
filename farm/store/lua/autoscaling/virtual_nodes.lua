-- Records for nodes that a pool would start, on which the placement rules can be evaluated.
local db = require("core.db")
local membership = require("nodes.membership")
local placement = require("scheduling.placement")

local virtual_nodes = {}

-- A job whose --node-prepare has failed on this many nodes of a pool causes no further allocation there.
local MAX_PREPARE_FAILURES = 3

function virtual_nodes.create(template)
  local node = {
    name = "", capacity = template.capacity, declared_groups = template.groups, claim_count = 0, used = {},
    tags = {}, gpus = {}, busy_gpus = {}, switches_user = db.farm.shared,
    expires_at = template.lifetime and db.monotonic + template.lifetime,
  }
  for index = 1, template.capacity.gpus do node.gpus[index] = tostring(index) end
  membership.update_groups(node, {})
  return node
end

-- Returns the reason why a new node of the pool could not start the step's task, and a detail, or nil.
function virtual_nodes.find_mismatch(template, step)
  local _, reason, detail = placement.count_fitting(virtual_nodes.create(template), step)
  if reason or not step.has_hooks then return reason, detail end
  local failure_count = 0
  for name in pairs(db.get_job(step.job).prepare_failed_nodes) do
    if name:match("^(.*)%-") == template.pool then failure_count = failure_count + 1 end
  end
  if failure_count >= MAX_PREPARE_FAILURES then return "prepare_failed" end
end

return virtual_nodes
