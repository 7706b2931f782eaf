#!lua flags=no-writes
-- Places the startable tasks, in memory only, on the registered nodes, then on the pools' pending nodes, and
-- then on new nodes. The modified records are never flushed.
-- Request: pools: [{template, pending (node names), max_new}].
-- Reply: new_counts (the new nodes that received a task, for each pool), surplus (the pending nodes that
--   received none; empty if there were too many steps to examine).
local db = require("core.db")
local virtual_nodes = require("autoscaling.virtual_nodes")
local allocations = require("claims.allocations")
local liveness = require("nodes.liveness")
local class_index = require("scheduling.class_index")
local placement = require("scheduling.placement")

local call, pools = redis.call, db.request.pools
-- The number of steps and placements that one call evaluates, which bounds its duration.
local budget = 5000
local nodes, pending_names, new_counts = {}, {}, {}

-- Returns the classes in the queues of the pools' nodes, and those that no known node could run.
local function list_classes()
  local classes, seen_queues = call("SMEMBERS", "farm:unschedulable_classes"), {}
  for _, pool in ipairs(pools) do
    for _, queue in ipairs(virtual_nodes.create(pool.template).queues) do
      for _, owner in ipairs(seen_queues[queue] and {} or call("SMEMBERS", "farm:queue_owners:" .. queue)) do
        for _, class in ipairs(call("ZRANGE", "farm:scheduling_classes:" .. queue .. ":" .. owner, 0, -1)) do
          classes[#classes + 1] = class
        end
      end
      seen_queues[queue] = true
    end
  end
  return classes
end

local function multiply(amounts, factor)
  local products = {}
  for name, amount in pairs(amounts or {}) do products[name] = amount * factor end
  return products
end

-- Allocates `count` tasks. Unless they need devices or tags, all but the first are added as one claim.
local function allocate_tasks(node, step, count)
  local is_divisible = not (step.requirements.resources.gpus or step.requirements.tags)
  local claim
  for _ = 1, is_divisible and 1 or count do
    claim = { job = step.job, step = step.id, runner = "" }
    allocations.allocate(claim, node, step)
  end
  if is_divisible and count > 1 then
    claim.resources = multiply(claim.resources, count - 1)
    claim.farm_resources = multiply(claim.farm_resources, count - 1)
    allocations.reacquire(claim, node)
    local owner = db.get_owner(step.owner)
    owner.task_count = owner.task_count + count - 2
  end
end

local function has_free_cpu(node)
  return (node.used.cpus or 0) < node.capacity.cpus
end

-- Appends a new node of the first of `pool_indices` that may grow and can run the step. Returns it, or nil.
local function add_node(step, pool_indices)
  for _, index in ipairs(pool_indices) do
    if new_counts[index] < pools[index].max_new
      and not virtual_nodes.find_mismatch(pools[index].template, step) then
      new_counts[index] = new_counts[index] + 1
      nodes[#nodes + 1] = virtual_nodes.create(pools[index].template)
      return nodes[#nodes]
    end
  end
end

local function place_class(class)
  local first_step, pool_indices, node_index = class_index.get_first_step(class), {}, 1
  for index, pool in ipairs(pools) do
    if placement.count_fitting(virtual_nodes.create(pool.template), first_step) > 0 then
      table.insert(pool_indices, index)
    end
  end
  if not pool_indices[1] then return end
  for _, member in ipairs(call("ZRANGE", "farm:class_jobs:" .. class, 0, budget)) do
    local job = db.get_job(tonumber(member))
    for _, number in ipairs(job.ready_steps[class]) do
      local step = db.get_step(job.id .. ":" .. number)
      local remaining = placement.count_startable(step)
      budget = budget - 1
      while remaining > 0 and budget > 0 do
        local allowed_count = placement.count_allowed(step)
        if allowed_count <= 0 then return end
        while nodes[node_index] and not has_free_cpu(nodes[node_index]) do node_index = node_index + 1 end
        local node = nodes[node_index] or add_node(step, pool_indices)
        if not node then return end
        -- Only the step's minimum is allocated, so that no node is started for its optional CPUs.
        step.requirements.max_cpus = nil
        local count = math.min(remaining, allowed_count, (placement.count_fitting(node, step)))
        if count > 0 then allocate_tasks(node, step, count) end
        remaining, budget = remaining - count, budget - 1
        if remaining > 0 then node_index = node_index + 1 end
      end
      if budget <= 0 then return end
    end
  end
end

for _, name in ipairs(call("ZRANGE", "farm:node_heartbeats", 0, -1)) do
  local node = db.get_node(name)
  if liveness.is_accepting(node) and has_free_cpu(node) then nodes[#nodes + 1] = node end
end
for index, pool in ipairs(pools) do
  new_counts[index] = 0
  for _, name in ipairs(pool.pending) do
    if not db.get_node(name) then
      nodes[#nodes + 1] = virtual_nodes.create(pool.template)
      pending_names[nodes[#nodes]] = name
    end
  end
end
for _, class in ipairs(list_classes()) do
  if budget > 0 then place_class(class) end
end

local surplus = {}
for node, name in pairs(pending_names) do
  if budget > 0 and node.claim_count == 0 then surplus[#surplus + 1] = name end
end
return cmsgpack.pack({ new_counts = new_counts, surplus = surplus })
