-- Requeues preemptible tasks whose resources an ordinary task needs. Each node's heartbeat runs this.
-- farm.preemptions[node name] = {scheduling_class, task_count, runners} exists until the claims of `runners`
-- have ended. Meanwhile the node starts no preemptible task, so the freed resources accumulate.
local db = require("core.db")
local jobs = require("jobs.jobs")
local liveness = require("nodes.liveness")
local allocations = require("claims.allocations")
local placement = require("scheduling.placement")
local available_nodes = require("scheduling.available_nodes")
local candidates = require("scheduling.candidates")

local preemption = {}

local MAX_JOBS = 100

-- Returns the node's preemptible claims, oldest first. Ending one side of a loan would free no CPU.
local function list_preemptible_claims(node)
  local claims = {}
  for _, claim in ipairs(db.list_node_claims(node)) do
    if claim.quota_class == "preemptible" and claim.kind == "task" and claim.ordinals[1]
      and not (claim.expired or claim.lending or claim.borrowed_cpus) then
      claims[#claims + 1] = claim
    end
  end
  table.sort(claims, function(a, b) return a.claimed_at < b.claimed_at end)
  return claims
end

-- Returns how many tasks of the step's class could start, less those for which the other nodes have free
-- resources or are already freeing them.
local function count_unserved_tasks(node, step)
  local class, count = step.scheduling_class, 0
  for _, id in ipairs(redis.call("ZRANGE", "farm:class_jobs:" .. class, 0, MAX_JOBS - 1)) do
    local job = db.get_job(tonumber(id))
    for _, number in ipairs(job.ready_steps[class]) do
      count = count + db.get_step(job.id .. ":" .. number).startable_count
    end
  end
  count = math.min(count, (placement.count_allowed(step)))
  for name, pending in pairs(db.farm.preemptions or {}) do
    if pending.scheduling_class == class and liveness.is_accepting(db.get_node(name)) then
      count = count - pending.task_count
    end
  end
  for other, fitting_count in available_nodes.iterate(step) do
    if other ~= node then count = count - fitting_count end
  end
  return count
end

-- Recalls the youngest preemptible claims whose resources let the next ordinary step start on the node.
function preemption.preempt_tasks(node)
  local farm = db.farm
  if placement.get_preemption(node) or not (node.consuming and liveness.is_accepting(node)) then return end
  -- The claims are subtracted from the node's totals only to evaluate the placement rules without them.
  local claims, victims = list_preemptible_claims(node), {}
  for _, claim in ipairs(claims) do allocations.update_node(claim, node, -1) end
  local step, task_count = claims[1] and candidates.find_best(node), 0
  if step and not step.requirements.preemptible then
    task_count = math.min(count_unserved_tasks(node, step), (placement.count_fitting(node, step)))
  end
  for _, claim in ipairs(claims) do
    allocations.update_node(claim, node, 1)
    if task_count > 0 and placement.count_fitting(node, step) < task_count then
      allocations.update_node(claim, node, -1)
      victims[#victims + 1] = claim
    end
  end
  if not victims[1] then return end
  local runners = {}
  for _, claim in ipairs(victims) do
    allocations.update_node(claim, node, 1)
    runners[claim.runner] = true
    jobs.recall_claim(claim)
  end
  farm.preemptions = farm.preemptions or {}
  farm.preemptions[node.name] =
    { scheduling_class = step.scheduling_class, task_count = task_count, runners = runners }
  db.mark_dirty(farm)
end

return preemption
