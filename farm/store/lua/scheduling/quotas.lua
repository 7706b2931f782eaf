-- Quotas limit the CPUs, GPU units and memory of an owner's running tasks. Preemptible tasks are exempt.
-- The totals are kept even without quotas, so that a new quota applies to the tasks that are running.
local db = require("core.db")
local gpus = require("scheduling.gpus")

local quotas = {}

local RESOURCES = { "cpus", "gpus", "mem" }

function quotas.get_quota(step)
  local all = db.farm.quotas
  return all and not step.requirements.preemptible and (all[step.owner] or all["*"]) or nil
end

-- Returns the amount of the resource `name` that one task of the step counts against a quota.
-- `resources` replaces the step's own, if the allocation depends on the node.
function quotas.get_demand(step, name, resources)
  resources = resources or step.requirements.resources
  if name == "gpus" then return gpus.get_units(resources, step.requirements.gpu_share) end
  return resources[name] or 0
end

local function get_used(owner, name, is_borrower)
  if name ~= "cpus" then return owner[name] or 0 end
  return owner.cpus - (owner.preemptible_cpus or 0) - (is_borrower and owner.lent_cpus or 0)
end

-- Returns how many more tasks the owner's quota allows and, if none, the resource that is exhausted.
-- With `is_borrower`, lent CPUs count as free. `resources` is as for get_demand.
function quotas.count_allowed(step, is_borrower, resources)
  local quota, count = quotas.get_quota(step), math.huge
  if not quota then return count end
  local owner = db.get_owner(step.owner)
  for _, name in ipairs(RESOURCES) do
    local amount = quotas.get_demand(step, name, resources)
    if quota[name] and amount > 0 then
      count = math.min(count, math.floor((quota[name] - get_used(owner, name, is_borrower)) / amount))
      if count <= 0 then return 0, name end
    end
  end
  return count
end

-- Returns whether the step, which lacks quota for the resource `name`, can start once other tasks have ended.
function quotas.can_wait(step, name)
  return quotas.get_demand(step, name) <= quotas.get_quota(step)[name]
end

-- Returns the first of `waiting_steps` (by resource) whose quota the step would take, or nil.
-- Such a step must not start, or an owner's small tasks would starve the same owner's larger ones.
function quotas.find_delayed_step(step, waiting_steps)
  if step.requirements.preemptible then return nil end
  for _, name in ipairs(RESOURCES) do
    if waiting_steps[name] and quotas.get_demand(step, name) > 0 then return waiting_steps[name] end
  end
end

-- Adds (`sign` +1) or subtracts (-1) a claim that has a quota_class in the totals.
function quotas.update_totals(claim, node, owner, sign)
  if claim.quota_class == "preemptible" then
    db.increment(owner, "preemptible_cpus", sign * claim.resources.cpus)
    db.increment(node, "preemptible_count", sign)
  else
    db.increment(owner, "gpus", sign * gpus.get_units(claim.resources, claim.gpu_share))
    db.increment(owner, "mem", sign * (claim.resources.mem or 0))
  end
end

return quotas
