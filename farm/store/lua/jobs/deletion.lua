-- Deletes the keys of a purged job, within each script's budget. No index refers to the job any more.
local work_list = require("core.work_list")

local deletion = {}

local call = redis.call
local STEP_KEYS = {
  "pages", "queued_pages", "retry_counts", "results", "dependents", "task_dependents",
  "calls", "call_results", "escalated_tasks",
}

-- item.steps lists {id, page_count, dependency_count} for each step that remains to be deleted.
function deletion.erase_job(item)
  while item.steps[1] do
    local step = item.steps[#item.steps]
    while step.page_count > 0 do
      step.page_count = step.page_count - 1
      call("UNLINK", "farm:attempts:" .. step.id .. ":" .. step.page_count)
      if not work_list.spend_budget(2) then return false end
    end
    for _, name in ipairs(STEP_KEYS) do call("UNLINK", "farm:" .. name .. ":" .. step.id) end
    for index = 0, step.dependency_count - 1 do
      local edge_id = step.id .. ":" .. index
      call("UNLINK", "farm:dependency_states:" .. edge_id, "farm:dependency_counts:" .. edge_id)
    end
    table.remove(item.steps)
    if not work_list.spend_budget(10) then return false end
  end
  repeat
    local digest = call("SPOP", "farm:job_blobs:" .. item.job)
    if not digest then return true end
    if call("HINCRBY", "farm:blob_refcounts", digest, -1) == 0 then
      call("HDEL", "farm:blob_refcounts", digest)
      call("UNLINK", "farm:blob:" .. digest)
    end
  until not work_list.spend_budget(5)
  return false
end

return deletion
