-- Finds the steps that are served before a given step, for `farm why`.
local placement = require("scheduling.placement")
local class_index = require("scheduling.class_index")
local candidates = require("scheduling.candidates")
local quotas = require("scheduling.quotas")

local competitors = {}

local MAX_CLASSES = 100

-- Returns the earlier step of the same owner and queue for which a claim keeps the quota, or nil.
function competitors.find_quota_waiter(step)
  local key, waiting_steps = "farm:scheduling_classes:" .. step.queue .. ":" .. step.owner, {}
  for _, class in ipairs(redis.call("ZRANGE", key, 0, MAX_CLASSES - 1)) do
    if class == step.scheduling_class then return quotas.find_delayed_step(step, waiting_steps) end
    local other = class_index.get_first_step(class)
    local _, limit, resource = placement.count_allowed(other)
    if limit == "quota" and quotas.can_wait(other, resource) then
      waiting_steps[resource] = waiting_steps[resource] or other
    end
  end
end

-- Returns the best step of another job that could run on one of `nodes` and is served before `step`, or nil.
function competitors.find_competitor(step, nodes)
  local best_step, is_scanned = step, {}
  local function scan_owner(queue, owner)
    local key = "farm:scheduling_classes:" .. queue .. ":" .. owner
    for _, class in ipairs(redis.call("ZRANGE", key, 0, MAX_CLASSES - 1)) do
      local other = class_index.get_first_step(class)
      if not candidates.outranks(other, best_step) then return end
      for _, node in ipairs(other.job ~= step.job and placement.count_allowed(other) > 0 and nodes or {}) do
        if not placement.find_mismatch(node, other) then best_step = other; return end
      end
    end
  end
  for _, node in ipairs(nodes) do
    for _, queue in ipairs(node.queues) do
      local owners = is_scanned[queue] and {} or redis.call("SMEMBERS", "farm:queue_owners:" .. queue)
      for _, owner in ipairs(owners) do scan_owner(queue, owner) end
      is_scanned[queue] = true
    end
  end
  return best_step ~= step and best_step or nil
end

return competitors
