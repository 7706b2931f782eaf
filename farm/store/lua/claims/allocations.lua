-- Resource accounting. Each claim records its allocation, and nodes, owners, jobs and steps keep the totals.
local db = require("core.db")
local placement = require("scheduling.placement")
local class_index = require("scheduling.class_index")
local fair_share = require("scheduling.fair_share")
local gpus = require("scheduling.gpus")
local quotas = require("scheduling.quotas")
local loans = require("scheduling.loans")

local allocations = {}

-- Milliseconds of task time after which a job or an owner moves to the back of the round-robin order.
local QUANTUM = 100

-- The lowest --per-node limit among a tag's current holders applies to all of them.
local function update_tags(claim, node, sign)
  for tag, limit in pairs(claim.tags) do
    local usage = node.tags[tag] or { count = 0, limits = {} }
    db.increment(usage.limits, tostring(limit), sign)
    usage.count, usage.limit = usage.count + sign, math.huge
    for holder_limit in pairs(usage.limits) do usage.limit = math.min(usage.limit, tonumber(holder_limit)) end
    node.tags[tag] = usage.count > 0 and usage or nil
  end
end

-- Adds (`sign` +1) or subtracts (-1) the claim's allocation in the totals that the placement rules read.
local function update_node(claim, node, sign)
  for name, amount in pairs(claim.resources) do db.increment(node.used, name, sign * amount) end
  if claim.gpus then gpus.update_node(claim, node, sign) end
  if claim.tags then update_tags(claim, node, sign) end
end
allocations.update_node = update_node

-- Removes the claim from its node's preemption, which ends with its last claim.
local function end_preemption(claim, node)
  local farm, preemption = db.farm, placement.get_preemption(node)
  if not (preemption and preemption.runners[claim.runner]) then return end
  preemption.runners[claim.runner] = nil
  if not next(preemption.runners) then farm.preemptions[node.name] = nil end
  if not next(farm.preemptions) then farm.preemptions = nil end
  db.mark_dirty(farm)
end

-- Adds (`sign` +1) or subtracts (-1) the claim's allocation in every total.
local function update_totals(claim, node, sign)
  local job, cpu_delta = db.get_job(claim.job), sign * (claim.resources.cpus or 0)
  local owner = db.get_owner(job.owner)
  update_node(claim, node, sign)
  if claim.quota_class then quotas.update_totals(claim, node, owner, sign) end
  if db.farm.fair_share then fair_share.update_average(owner) end
  if claim.borrowed_cpus then loans.update_cpu_count(node, "borrowed", sign * claim.borrowed_cpus) end
  if claim.farm_resources then
    for name, amount in pairs(claim.farm_resources) do db.increment(db.farm.used, name, sign * amount) end
    db.mark_dirty(db.farm)
  end
  if claim.step then
    local step = db.get_step(claim.step)
    step.claim_count, owner.task_count = step.claim_count + sign, owner.task_count + sign
  end
  node.claim_count = node.claim_count + sign
  job.cpus, owner.cpus = job.cpus + cpu_delta, owner.cpus + cpu_delta
  db.update_set("farm:running:" .. job.id, node.name .. " " .. claim.runner, sign)
  db.mark_dirty(node)
  db.mark_dirty(job)
  db.mark_dirty(owner)
  class_index.invalidate_rank(job)
end

-- Allocates the resources of one task of `step` to a new claim. Without a step, the claim takes none.
function allocations.allocate(claim, node, step)
  claim.resources = {}
  if step then
    local requirements = step.requirements
    claim.resources, claim.farm_resources = placement.get_demand(node, step)
    if requirements.max_cpus then placement.expand_demand(claim.resources, node, step) end
    claim.tags = requirements.tags
    claim.quota_class = requirements.preemptible and "preemptible"
      or (claim.resources.mem or claim.resources.gpus) and "counted" or nil
    claim.deadline = requirements.time_limit and db.monotonic + requirements.time_limit
  end
  if node.loans then
    local shortfall = (claim.resources.cpus or 0) - math.max(0, node.capacity.cpus - (node.used.cpus or 0))
    claim.borrowed_cpus = shortfall > 0 and shortfall or nil
  end
  if claim.resources.gpus then gpus.assign(claim, node, step.requirements.gpu_share) end
  update_totals(claim, node, 1)
end

function allocations.free(claim, node)
  if claim.nesting_depth then loans.release_claim(claim, node) end
  if db.farm.preemptions then end_preemption(claim, node) end
  update_totals(claim, node, -1)
end

-- Takes the claim's allocation again without a check. It must have been freed earlier in the same script.
function allocations.reacquire(claim, node)
  update_totals(claim, node, 1)
end

-- Takes an expired claim's exact allocation again if it is still free. Returns whether it was.
function allocations.try_restore(claim, node, step)
  if placement.count_fitting(node, step) == 0 or placement.count_allowed(step) == 0 then return false end
  for name, amount in pairs(claim.resources) do
    if (node.used[name] or 0) + amount > (node.capacity[name] or 0) then return false end
  end
  for _, id in ipairs(claim.gpus or {}) do
    if not gpus.is_free(node, id, claim.gpu_share) then return false end
  end
  update_totals(claim, node, 1)
  return true
end

-- `account` is a job or an owner. If its quantum expires, returns its new round-robin index.
local function charge_account(account, milliseconds, new_index)
  account.quantum_used = account.quantum_used + milliseconds
  if account.quantum_used < QUANTUM then return nil end
  account.quantum_used = 0
  account.round_robin_index = new_index or class_index.get_last_position(account.round_robin_index)
  return account.round_robin_index
end

-- Charges the claim's duration to its job and owner. Returns whether either has used up its quantum.
function allocations.charge_time(claim)
  local job = db.get_job(claim.job)
  local milliseconds = math.max(1, math.floor((db.now_microseconds - claim.claimed_at) / 1000))
  local new_index = charge_account(job, milliseconds)
  return (charge_account(db.get_owner(job.owner), milliseconds, new_index) or new_index) ~= nil
end

return allocations
