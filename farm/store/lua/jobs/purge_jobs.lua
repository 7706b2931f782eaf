#!lua flags=allow-oom
-- Deletes ended jobs, last first, except those that an active job depends on or whose tasks a job has reused.
-- Idempotent.
-- Request: jobs (ids), dry_run, ended_at (each job's expected end time; a job that has run since is kept),
--   usage (job id -> [{day, node, owner, sums}], which is added to "farm:purged_usage").
-- Reply: purged (ids), remaining_count (ids at the start of the list that exceeded the budget), reusing_jobs.
--   If the work list is not empty, only backlog: the caller drains the list and repeats the request.
--   A dry run keeps no job because of reuse, since the reusing jobs may be purged too. It returns them
--   instead in reusing_jobs, which has a list for each id in purged.
local db = require("core.db")
local work_list = require("core.work_list")
local transaction = require("core.transaction")

local call, request = redis.call, db.request

local function has_active_dependent(key)
  for _, packed in ipairs(call("LRANGE", key, 0, -1)) do
    work_list.spend_budget(3)
    local downstream = db.get_step(cmsgpack.unpack(packed).downstream)
    if downstream and not db.get_job(downstream.job).ended_at then return true end
  end
  return false
end

local function list_reusing_jobs(job_id)
  local ids = {}
  for _, id in ipairs(call("SMEMBERS", "farm:reusing_jobs:" .. job_id)) do
    work_list.spend_budget(1)
    if call("EXISTS", "farm:job:" .. id) == 1 then ids[#ids + 1] = tonumber(id) end
  end
  return ids
end

-- Returns nil if the job, or a job that depends on it, has not ended.
local function list_erasable_steps(job)
  if not job.ended_at or has_active_dependent("farm:dependents:" .. job.id) then return nil end
  local erasable_steps = {}
  for number = 1, job.step_count do
    local step = db.get_step(job.id .. ":" .. number)
    if has_active_dependent("farm:dependents:" .. step.id) then return nil end
    if has_active_dependent("farm:task_dependents:" .. step.id) then return nil end
    erasable_steps[number] = {
      id = step.id, page_count = math.ceil(step.total / PAGE_SIZE),
      dependency_count = #(step.task_dependencies or {}),
    }
  end
  return erasable_steps
end

local function add_purged_usage(usage)
  local field = table.concat({ usage.day, usage.node, usage.owner }, " ")
  local stored = db.get("farm:purged_usage", field)
  if not stored then return db.create("farm:purged_usage", field, usage) end
  for name, value in pairs(usage.sums) do
    local total = stored.sums[name] or 0
    stored.sums[name] = name == "max_rss_bytes" and math.max(total, value) or total + value
  end
  db.mark_dirty(stored)
end

local function delete_job(job, erasable_steps)
  local id = job.id
  for _, usage in ipairs(request.usage[id] or {}) do
    add_purged_usage(usage)
    work_list.spend_budget(3)
  end
  call("ZREM", "farm:jobs:" .. job.owner, id)
  call("ZREM", "farm:job_names:" .. job.owner, job.name .. "\0" .. string.format("%012d", id))
  if job.key then call("HDEL", "farm:idempotency_keys", job.key) end
  if job.has_subscription then call("HDEL", "farm:subscriptions", id) end
  call("UNLINK", "farm:job:" .. id, "farm:hooks:" .. id, "farm:dependents:" .. id, "farm:reusing_jobs:" .. id)
  work_list.push({ kind = "erase_job", job = id, steps = erasable_steps })
  db.farm.purge_count = db.farm.purge_count + 1
  db.mark_dirty(db.farm)
end

-- An item on the work list, such as a retry, may be about to make one of these jobs active again.
if db.farm.backlog then return transaction.commit({}) end

local purged, reusing_jobs, remaining_count = {}, {}, #request.jobs
for index = remaining_count, 1, -1 do
  local id = request.jobs[index]
  local job = db.get_job(id)
  local is_unchanged = job and (not request.ended_at or request.ended_at[index] == job.ended_at)
  local erasable_steps = is_unchanged and list_erasable_steps(job)
  local reusing_ids = erasable_steps and list_reusing_jobs(id)
  if erasable_steps and request.dry_run then
    purged[#purged + 1], reusing_jobs[#purged + 1] = id, reusing_ids
  elseif erasable_steps and not reusing_ids[1] then
    purged[#purged + 1] = id
    delete_job(job, erasable_steps)
  end
  remaining_count = index - 1
  if not work_list.spend_budget(job and 10 * job.step_count or 1) then break end
end
return transaction.commit({ purged = purged, reusing_jobs = reusing_jobs, remaining_count = remaining_count })
