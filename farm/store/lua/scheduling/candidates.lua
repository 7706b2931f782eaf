-- Searches the index for the best step that can start on a node, and the best that should reserve the node.
local db = require("core.db")
local liveness = require("nodes.liveness")
local placement = require("scheduling.placement")
local available_nodes = require("scheduling.available_nodes")
local class_index = require("scheduling.class_index")
local dispatch = require("scheduling.dispatch")
local fair_share = require("scheduling.fair_share")
local quotas = require("scheduling.quotas")
local steps = require("jobs.steps")

local candidates = {}

-- Limits for each queue and owner: classes read, classes that only lack free CPUs or memory on this node,
-- and restarts of the scan after a fenced step was removed from the index.
local MAX_CLASSES, MAX_BUSY_CLASSES, MAX_SCANS = 1000, 50, 200

-- The fair-share order: higher priority first, then the owner with less usage, then the job with fewer
-- CPUs in use. Ties are broken round-robin. `other` may be nil.
local function outranks(step, other)
  if not other then return true end
  if step.priority ~= other.priority then return step.priority > other.priority end
  if step.owner ~= other.owner then
    local owner, other_owner = db.get_owner(step.owner), db.get_owner(other.owner)
    local usage, other_usage = fair_share.get_usage(step.owner), fair_share.get_usage(other.owner)
    if usage ~= other_usage then return usage < other_usage end
    if owner.round_robin_index ~= other_owner.round_robin_index then
      return owner.round_robin_index < other_owner.round_robin_index
    end
  end
  local rank, other_rank = db.get_job(step.job).rank, db.get_job(other.job).rank
  if rank ~= other_rank then return rank < other_rank end
  return step.job < other.job
end
candidates.outranks = outranks

-- A step reserves at most one node per startable task, and only if it needs several units of `resource`,
-- or a GPU that others share, because only then can smaller tasks starve it.
local function may_reserve(node, step, resource)
  local is_shared_gpu = resource == "gpus" and node.gpu_shares
  if placement.get_demand(node, step)[resource] <= 1 and not is_shared_gpu then return false end
  local reserved_count = 0
  for name in pairs(step.reserved_nodes or {}) do
    local other = db.get_node(name)
    if other.reserved_step == step.id and liveness.is_accepting(other) then
      reserved_count = reserved_count + 1
    end
  end
  return reserved_count < step.startable_count
end

-- Scans one owner's classes in order. Returns the first step that can start on the node, the first one before
-- it that may reserve the node, and true if the index has changed so that the scan must restart.
local function scan_classes(node, key)
  local offset, batch_size, busy_count, reserving_step = 0, 1, 0, nil
  local waiting_steps -- The first step that waits for the owner's quota, by resource.
  while offset < MAX_CLASSES and busy_count < MAX_BUSY_CLASSES do
    local classes = redis.call("ZRANGE", key, offset, offset + batch_size - 1)
    if not classes[1] then break end
    for _, class in ipairs(classes) do
      local step = class_index.get_first_step(class)
      if steps.is_fenced(step) then
        -- This removes the step from the index. The operation indexes it again when it has finished with it.
        steps.update_state(step)
        return nil, reserving_step, true
      end
      local allowed_count, limit, detail = placement.count_allowed(step)
      if limit == "owner_limit" then return nil, nil end
      if limit == "quota" and quotas.can_wait(step, detail) then
        waiting_steps = waiting_steps or {}
        waiting_steps[detail] = waiting_steps[detail] or step
        if detail == "cpus" then busy_count = busy_count + 1 end
      elseif allowed_count > 0 and not (waiting_steps and quotas.find_delayed_step(step, waiting_steps)) then
        local fitting_count, reason, resource = placement.count_fitting(node, step)
        if fitting_count > 0 then
          if not available_nodes.has_better_node(node, step) then return step, reserving_step end
          dispatch.offer_tasks(step, 0, 0)
        end
        if reason == "reserved" or reason == "busy" and (resource == "cpus" or resource == "mem") then
          busy_count = busy_count + 1
        end
        if reason == "busy" and not reserving_step and may_reserve(node, step, resource) then
          reserving_step = step
        end
      end
    end
    offset, batch_size = offset + batch_size, batch_size * 4
  end
  return nil, reserving_step
end

-- Returns the best step that can start on the node, and the best that may reserve it. Either may be nil.
function candidates.find_best(node)
  local best_step, best_reserving_step
  for _, queue in ipairs(node.queues) do
    for _, owner in ipairs(redis.call("SMEMBERS", "farm:queue_owners:" .. queue)) do
      local step, reserving_step, must_restart
      for _ = 1, MAX_SCANS do
        step, reserving_step, must_restart =
          scan_classes(node, "farm:scheduling_classes:" .. queue .. ":" .. owner)
        if not must_restart then break end
      end
      if step and outranks(step, best_step) then best_step = step end
      if reserving_step and outranks(reserving_step, best_reserving_step) then
        best_reserving_step = reserving_step
      end
    end
  end
  return best_step, best_reserving_step
end

return candidates
