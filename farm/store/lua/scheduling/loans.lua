-- Loans prevent deadlock among nested jobs: a task that waits for other jobs lends them its CPUs and its
-- share of the owner's limit. "farm:children:RUNNER" holds the jobs that the runner's task has submitted or
-- waited for.
-- A loan serves only a job whose nesting_depth exceeds the lender's. Otherwise each waiting task of an array
-- would start the next one, and the number of waiting processes would be unbounded.
-- node.loans counts `lent` and `borrowed` CPUs. Their minimum, `overlap`, is allocated to two claims at once,
-- and node.used.cpus counts it only once.
local db = require("core.db")
local liveness = require("nodes.liveness")
local placement = require("scheduling.placement")
local steps = require("jobs.steps")

local loans = {}

-- One selection reads at most this many children of a lender, and this many lenders of other nodes.
local MAX_CHILDREN, MAX_REMOTE_LENDERS = 200, 16

local function get_children_key(claim)
  return "farm:children:" .. claim.runner
end

-- Adds `delta` to node.loans[field], where `field` is "lent" or "borrowed".
function loans.update_cpu_count(node, field, delta)
  local totals = node.loans or { lent = 0, borrowed = 0, overlap = 0 }
  totals[field] = totals[field] + delta
  local overlap = math.min(totals.lent, totals.borrowed)
  db.increment(node.used, "cpus", totals.overlap - overlap)
  totals.overlap = overlap
  node.loans = totals.lent + totals.borrowed > 0 and totals or nil
  db.mark_dirty(node)
end

function loans.set_lending(claim, node, is_lending)
  if (claim.lending or false) == is_lending then return end
  local sign, owner = is_lending and 1 or -1, db.get_owner(db.get_job(claim.job).owner)
  claim.lending = is_lending or nil
  loans.update_cpu_count(node, "lent", sign * (claim.resources.cpus or 0))
  db.increment(owner, "lender_count", sign)
  if claim.quota_class ~= "preemptible" then
    -- A claim that began to lend in an older format was never added, so the total is clamped at zero.
    db.increment(owner, "lent_cpus", math.max(sign * (claim.resources.cpus or 0), -(owner.lent_cpus or 0)))
  end
  db.increment(db.farm, "lender_count", sign)
  -- Written at once, because loans.select_step reads the set later in the same script.
  redis.call(is_lending and "SADD" or "SREM", "farm:lenders", node.name .. " " .. claim.runner)
  db.mark_dirty(claim)
  db.mark_dirty(owner)
  db.mark_dirty(db.farm)
end

function loans.add_child(claim, job)
  job.nesting_depth = math.max(job.nesting_depth or 0, claim.nesting_depth + 1)
  db.mark_dirty(job)
  redis.call("ZADD", get_children_key(claim), job.id, job.id)
end

function loans.release_claim(claim, node)
  loans.set_lending(claim, node, false)
  redis.call("DEL", get_children_key(claim))
  claim.nesting_depth, claim.wait_expires_at = nil, nil
end

-- Returns the oldest children that have not ended. A job depends only on older jobs, so these can progress.
local function list_children(claim)
  local key, children = get_children_key(claim), {}
  for _, id in ipairs(redis.call("ZRANGE", key, 0, MAX_CHILDREN - 1)) do
    local job = db.get_job(tonumber(id))
    if job and not job.ended_at then children[#children + 1] = job else redis.call("ZREM", key, id) end
  end
  return children
end

-- Returns the children of the node's lenders and of a sample of other lenders, and the CPUs lent by depth.
local function list_candidates(node)
  local candidates, lent_by_depth = {}, {}
  local function add_children(claim)
    local children = list_children(claim)
    for _, job in ipairs(children) do candidates[job] = true end
    return children[1] ~= nil
  end
  for _, claim in ipairs(node.loans and db.list_node_claims(node) or {}) do
    -- A lender whose last child has ended is about to resume, so its CPUs are not offered.
    if claim.lending and add_children(claim) then
      db.increment(lent_by_depth, claim.nesting_depth, claim.resources.cpus or 0)
    end
  end
  if node.state == "up" then
    for _, holder in ipairs(redis.call("SRANDMEMBER", "farm:lenders", MAX_REMOTE_LENDERS)) do
      local node_name, runner = holder:match("^(%S+) (%S+)$")
      if node_name ~= node.name then add_children(db.get_claim(node_name, runner)) end
    end
  end
  return candidates, lent_by_depth
end

local function count_spare_cpus(node, lent_by_depth, job)
  local spare_cpus = node.loans and -node.loans.overlap or 0
  for depth, cpus in pairs(lent_by_depth) do
    if depth < job.nesting_depth then spare_cpus = spare_cpus + cpus end
  end
  return math.max(0, spare_cpus)
end

-- A stopping node waits for its tasks, so it must still run the jobs that those tasks wait for.
local function can_host_borrowers(node)
  local is_running = node.state == "up" or node.state == "stopping" and not node.evicting
  if not is_running or node.drain_reason or liveness.is_silent(node) then return false end
  if node.loans and node.loans.lent > node.loans.overlap then return true end
  return (node.used.cpus or 0) < node.capacity.cpus
    and (node.loans or db.farm.quotas or next(db.farm.owner_limits))
end

-- Returns the first step, by `outranks`, that a loan lets start on the node, and how many tasks can start.
function loans.select_step(node, outranks)
  if not can_host_borrowers(node) then return nil end
  local candidates, lent_by_depth = list_candidates(node)
  local best_step, best_count
  for job in pairs(candidates) do
    local spare_cpus = count_spare_cpus(node, lent_by_depth, job)
    for _, step_numbers in pairs(job.ready_steps) do
      local step = db.get_step(job.id .. ":" .. step_numbers[1])
      local allowed_count = placement.count_allowed(step, db.get_owner(step.owner).lender_count)
      local fitting_count = placement.count_fitting(node, step, spare_cpus)
      local count = math.min(allowed_count, step.startable_count, fitting_count)
      if count > 0 and not steps.is_fenced(step) and outranks(step, best_step) then
        best_step, best_count = step, count
      end
    end
  end
  return best_step, best_count
end

return loans
