-- The index of steps that can start a task: queue -> owners -> scheduling classes -> jobs -> steps.
-- The steps of a class have the same queue, owner, priority and requirements, so a claim evaluates only the
-- first step of each class. A class that no known node could run is kept in a separate set, which claims
-- do not read.
local db = require("core.db")
local placement = require("scheduling.placement")

local class_index = {}

local call = redis.call
-- A score packs priority, CPUs in use and round-robin index into one number. These are the last two ranges.
local CPU_RANGE, ROUND_ROBIN_RANGE = 1024, 2 ^ 32
local stale_jobs
reset_per_call(function() stale_jobs = {} end)

-- Returns a round-robin index at the back of the order, for a new job or for a job or owner that has used its
-- quantum. If `current_index` is already the last, it is returned unchanged, which saves reindexing.
function class_index.get_last_position(current_index)
  local farm = db.farm
  if current_index ~= farm.round_robin_index then
    farm.round_robin_index = (farm.round_robin_index + 1) % ROUND_ROBIN_RANGE
    db.mark_dirty(farm)
  end
  return farm.round_robin_index
end

-- Ids are padded so that jobs of equal rank sort by age.
local function format_member(job)
  return string.format("%012d", job.id)
end

local function compute_rank(job)
  return math.min(job.cpus, CPU_RANGE - 1) * ROUND_ROBIN_RANGE + job.round_robin_index
end

function class_index.get_first_step(class)
  local member = call("ZRANGE", "farm:class_jobs:" .. class, 0, 0)[1]
  local job = member and db.get_job(tonumber(member))
  return job and db.get_step(job.id .. ":" .. job.ready_steps[class][1])
end

-- Returns whether a known node could run the step. With `require_up`, stopped nodes do not count.
function class_index.is_schedulable(step, require_up)
  for _, name in ipairs(call("HKEYS", "farm:nodes")) do
    local node = db.get_node(name)
    local is_candidate = node.state == "up" or not require_up and node.state ~= "removed"
    if is_candidate and not placement.find_mismatch(node, step) then return true end
  end
  return false
end

-- Scores the class by its priority and the rank of its first job, or removes it if it is empty.
function class_index.update_class(class, is_new)
  local queue, priority, owner = class:match("^(%S+) (%S+) %S+ (.*)$")
  local key = "farm:scheduling_classes:" .. queue .. ":" .. owner
  local first = call("ZRANGE", "farm:class_jobs:" .. class, 0, 0, "WITHSCORES")
  if not first[1] then
    call("SREM", "farm:unschedulable_classes", class)
    call("ZREM", key, class)
    if call("EXISTS", key) == 0 then call("SREM", "farm:queue_owners:" .. queue, owner) end
    return
  end
  local score = (1000 - priority) * CPU_RANGE * ROUND_ROBIN_RANGE + first[2]
  if not is_new then
    call("ZADD", key, "XX", score, class)
  elseif class_index.is_schedulable(class_index.get_first_step(class)) then
    call("ZADD", key, score, class)
    call("SADD", "farm:queue_owners:" .. queue, owner)
  else
    call("SADD", "farm:unschedulable_classes", class)
  end
end

local function remove_step(job, step, class)
  local step_numbers = job.ready_steps[class]
  for index, number in ipairs(step_numbers) do
    if number == step.number then table.remove(step_numbers, index); break end
  end
  if not step_numbers[1] then
    job.ready_steps[class] = nil
    call("ZREM", "farm:class_jobs:" .. class, format_member(job))
    class_index.update_class(class)
  end
end

local function insert_step(job, step, class)
  local step_numbers = job.ready_steps[class]
  if step_numbers then
    local index = #step_numbers
    while index > 0 and step_numbers[index] > step.number do index = index - 1 end
    table.insert(step_numbers, index + 1, step.number)
  else
    local is_new = call("EXISTS", "farm:class_jobs:" .. class) == 0
    job.rank = job.rank or compute_rank(job)
    job.ready_steps[class], stale_jobs[job] = { step.number }, true
    call("ZADD", "farm:class_jobs:" .. class, job.rank, format_member(job))
    class_index.update_class(class, is_new)
    db.farm.index_version = db.farm.index_version + 1
    db.mark_dirty(db.farm)
  end
end

-- Indexes the step under `class`, or removes it from the index if `class` is nil.
function class_index.set_step_class(step, class)
  local old_class = step.indexed_class
  if old_class == class then return end
  local job = db.get_job(step.job)
  step.indexed_class = class
  db.mark_dirty(job)
  if old_class then remove_step(job, step, old_class) end
  if class then insert_step(job, step, class) end
end

-- Call this when the job's cpus or round_robin_index may have changed. update_ranks then updates the index.
function class_index.invalidate_rank(job)
  stale_jobs[job] = true
end

function class_index.update_ranks()
  for job in pairs(stale_jobs) do
    local rank = compute_rank(job)
    if rank ~= job.rank then
      job.rank = rank
      db.mark_dirty(job)
      for class in pairs(job.ready_steps) do
        call("ZADD", "farm:class_jobs:" .. class, rank, format_member(job))
        class_index.update_class(class)
      end
    end
    stale_jobs[job] = nil
  end
end

return class_index
