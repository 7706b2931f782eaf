-- The rules for whether a step's task may start on a node. Claims, dispatch and `farm why` all use them.
-- A function that rejects a task also returns a reason code and, for some reasons, a detail.
local db = require("core.db")
local rejected_accounts = require("nodes.rejected_accounts")
local maintenance = require("nodes.maintenance")
local gpus = require("scheduling.gpus")
local quotas = require("scheduling.quotas")

local placement = {}

local floor, min = math.floor, math.min

local function is_in_any_group(node, groups)
  for _, group in ipairs(groups) do
    if node.groups[group] then return true end
  end
end

-- Returns the reason why the node can never run the step under the current configuration, or nil.
function placement.find_mismatch(node, step)
  local requirements = step.requirements
  if requirements.nodes and not requirements.nodes[node.name] then return "node" end
  if requirements.exclude and requirements.exclude[node.name] then return "excluded" end
  if requirements.groups then
    for _, clause in ipairs(requirements.groups) do
      if not is_in_any_group(node, clause) then return "group", table.concat(clause, "|") end
    end
  end
  for name, amount in pairs(requirements.resources) do
    if amount > (db.farm.capacity[name] or node.capacity[name] or 0) then return "capacity", name end
  end
  local account_reason = (db.farm.shared or node.switches_user)
    and rejected_accounts.find_reason(node, db.get_job(step.job))
  if account_reason then return "account", account_reason end
  if step.has_hooks and db.get_job(step.job).prepare_failed_nodes[node.name] then return "prepare_failed" end
end

local function set_cpus(demand, node, step, cpus)
  local mem_per_cpu = step.requirements.mem_per_cpu
  demand.cpus = cpus
  if mem_per_cpu then demand.mem = min(node.capacity.mem, math.max(demand.mem or 0, mem_per_cpu * cpus)) end
end

-- Raises `demand` towards the step's max_cpus, as far as the node and the owner's quota have room.
function placement.expand_demand(demand, node, step)
  if node.reserved_step and node.reserved_step ~= step.id then return end
  local cpus = min(step.requirements.max_cpus, node.capacity.cpus - (node.used.cpus or 0))
  local mem_per_cpu = step.requirements.mem_per_cpu
  if mem_per_cpu then cpus = min(cpus, floor((node.capacity.mem - (node.used.mem or 0)) / mem_per_cpu)) end
  local one_cpu = { cpus = 1, mem = mem_per_cpu }
  cpus = min(cpus, (quotas.count_allowed(step, false, one_cpu)))
  if cpus > demand.cpus then set_cpus(demand, node, step, cpus) end
end

-- Returns the node's resources that one task takes, and the farm-wide resources or nil.
function placement.get_demand(node, step)
  local node_resources, farm_resources = {}, nil
  for name, amount in pairs(step.requirements.resources) do
    if db.farm.capacity[name] then
      farm_resources = farm_resources or {}
      farm_resources[name] = amount
    else
      node_resources[name] = amount
    end
  end
  if step.requirements.exclusive then
    set_cpus(node_resources, node, step, node.capacity.cpus)
    if node.gpus[1] and not step.requirements.gpu_share then node_resources.gpus = node.capacity.gpus end
  end
  return node_resources, farm_resources
end

-- Returns how many more tasks the step's own state and --max-running allow. The result may be negative.
function placement.count_startable(step)
  if step.view ~= "open" or step.result_buffer_full then return 0 end
  return min(step.counts.q or 0, (step.max_running or math.huge) - step.claim_count)
end

-- Returns how many more tasks the owner's limit, the owner's quota and the farm-wide resources allow.
-- `lender_count` of the owner's tasks do not count towards the owner's limit.
function placement.count_allowed(step, lender_count)
  local farm, count = db.farm, math.huge
  local limit = farm.owner_limits[step.owner] or farm.owner_limits["*"]
  if limit then
    count = limit - db.get_owner(step.owner).task_count + (lender_count or 0)
    if count <= 0 then return 0, "owner_limit", limit end
  end
  if farm.quotas then
    local quota_count, resource = quotas.count_allowed(step, lender_count ~= nil)
    if quota_count == 0 then return 0, "quota", resource end
    count = min(count, quota_count)
  end
  for name, amount in pairs(step.requirements.resources) do
    if farm.capacity[name] then
      count = min(count, floor((farm.capacity[name] - (farm.used[name] or 0)) / amount))
      if count <= 0 then return 0, "farm_busy", name end
    end
  end
  return count
end

-- Returns the reason why the node would be unavailable before the step's time limit, or nil.
local function find_time_conflict(node, step)
  local time_limit = step.requirements.time_limit
  if node.expires_at and db.monotonic + (time_limit or 0) > node.expires_at then return "lifetime" end
  if node.maintenance and maintenance.overlaps(node.maintenance, time_limit) then return "maintenance" end
end

-- Returns the node's entry in farm.preemptions, or nil.
function placement.get_preemption(node)
  return db.farm.preemptions and db.farm.preemptions[node.name]
end

-- Returns the step for which the node is reserved, or nil if there is none or it can no longer start there.
function placement.get_reserved_step(node)
  local step = node.reserved_step and db.get_step(node.reserved_step)
  if not (step and step.indexed_class) then return nil end
  if placement.find_mismatch(node, step) or find_time_conflict(node, step) then return nil end
  return placement.count_allowed(step) > 0 and step or nil
end

-- Returns the time by which the running tasks' time limits guarantee that `demand` is free, or nil.
local function find_latest_start(node, demand)
  local claims, shortfall = db.list_node_claims(node), {}
  for name, amount in pairs(demand) do
    shortfall[name] = amount - node.capacity[name] + (node.used[name] or 0)
  end
  table.sort(claims, function(a, b) return (a.deadline or math.huge) < (b.deadline or math.huge) end)
  for _, claim in ipairs(claims) do
    if not claim.expired then
      local is_satisfied = true
      for name in pairs(shortfall) do
        shortfall[name] = shortfall[name] - (claim.resources[name] or 0)
        if shortfall[name] > 0 then is_satisfied = false end
      end
      if is_satisfied then return claim.deadline end
    end
  end
end

-- The backfill rule: returns whether a task of `step`, which takes `demand`, could delay `reserved_step`.
-- A demand of one unit is met as soon as any holder ends, so only larger demands are protected.
local function delays_reservation(node, step, demand, reserved_step)
  if reserved_step == step or step.priority > reserved_step.priority then return false end
  local reserved_demand = placement.get_demand(node, reserved_step)
  -- A shared GPU becomes free only when its last holder ends, so it is protected from new shares.
  if step.requirements.gpu_share and reserved_demand.gpus
    and node.capacity.gpus - (node.used.gpus or 0) <= reserved_demand.gpus then
    return true
  end
  for name, amount in pairs(reserved_demand) do
    if amount > 1 and demand[name]
      and node.capacity[name] - (node.used[name] or 0) - demand[name] < amount then
      local time_limit = step.requirements.time_limit
      local latest_start = time_limit and find_latest_start(node, reserved_demand)
      return not (latest_start and db.monotonic + time_limit <= latest_start)
    end
  end
  return false
end

-- Returns how many of the step's tasks fit on the node now.
-- `lent_cpus` count as free. They also override a reservation, which could be waiting for their lender.
function placement.count_fitting(node, step, lent_cpus)
  local mismatch, detail = placement.find_mismatch(node, step)
  if mismatch then return 0, mismatch, detail end
  local requirements, count = step.requirements, math.huge
  local time_conflict = find_time_conflict(node, step)
  if time_conflict then return 0, time_conflict end
  if requirements.preemptible and placement.get_preemption(node) then return 0, "preempting" end
  if requirements.exclusive and db.farm.quotas then
    count = quotas.count_allowed(step, lent_cpus ~= nil, (placement.get_demand(node, step)))
    if count == 0 then return 0, "quota" end
  end
  local host_state = step.has_hooks and db.get_job(step.job).hosts[node.name]
  if host_state and host_state ~= "ready" then
    return 0, host_state == "preparing" and "preparing" or "releasing"
  end
  local backoff = node.backoff
  if backoff and backoff.scheduling_class == step.scheduling_class and db.monotonic < backoff.expires_at then
    return 0, "backoff"
  end
  if requirements.tags then
    for tag, limit in pairs(requirements.tags) do
      local usage = node.tags[tag]
      count = min(count, usage and min(limit, usage.limit) - usage.count or limit)
      if count <= 0 then return 0, "per_node", tag end
    end
  end
  local demand = placement.get_demand(node, step)
  for name, amount in pairs(demand) do
    local free = node.capacity[name] - (node.used[name] or 0)
    if lent_cpus and name == "cpus" then free = free + lent_cpus end
    if requirements.gpu_share and name == "gpus" then
      free = gpus.count_fitting_shares(node, requirements.gpu_share)
    end
    count = min(count, floor(free / amount))
    if count <= 0 then return 0, "busy", name end
  end
  local reserved_step = (lent_cpus or 0) == 0 and placement.get_reserved_step(node)
  if reserved_step and delays_reservation(node, step, demand, reserved_step) then
    return 0, "reserved", reserved_step.id
  end
  return count
end

return placement
