-- Marks as succeeded the tasks that --skip-done reuses from earlier jobs.
-- The caller stages them in a hash of numbered chunks. A chunk is a list of {ordinal, packed header and
-- attempt record, result}, all on one page. The step is blocked until the last chunk has been applied.
local db = require("core.db")
local work_list = require("core.work_list")
local tasks = require("jobs.tasks")
local steps = require("jobs.steps")

local reuse = {}

local call = redis.call

function reuse.schedule_chunks(step, staged)
  call("PERSIST", staged.key)
  -- The logs of reused tasks belong to the source jobs, which therefore must not be purged before this job.
  for _, job_id in ipairs(staged.source_jobs) do call("SADD", "farm:reusing_jobs:" .. job_id, step.job) end
  step.blocker_count = step.blocker_count + 1
  work_list.push({ kind = "reuse_tasks", step = step.id, key = staged.key, index = 0 })
end

local function apply_chunk(step, entries)
  local page_number, records, results = math.floor(entries[1][1] / PAGE_SIZE), {}, {}
  for _, entry in ipairs(entries) do
    if tasks.apply_transition(step, entry[1], "reuse") then
      records[#records + 1] = entry[2]
      if entry[3] then results[#results + 1], results[#results + 2] = entry[1], entry[3] end
    end
  end
  if results[1] then call("HSET", "farm:results:" .. step.id, unpack(results)) end
  if records[1] then
    call("RPUSH", "farm:attempts:" .. step.id .. ":" .. page_number, table.concat(records))
  end
  tasks.skip_empty_page(step, page_number)
end

function reuse.apply_chunks(item)
  local step = db.get_step(item.step)
  while step and not step.closed do
    local packed = call("HGET", item.key, item.index)
    if not packed then break end
    local entries = cmsgpack.unpack(packed)
    apply_chunk(step, entries)
    call("HDEL", item.key, item.index)
    item.index = item.index + 1
    if not work_list.spend_budget(5 + 3 * #entries + #packed / 500) then
      steps.update_state(step)
      return false
    end
  end
  call("UNLINK", item.key)
  if step then
    step.blocker_count = step.blocker_count - 1
    steps.update_state(step)
  end
  return true
end

return reuse
