-- The handler for each kind of item on the work list.
local db = require("core.db")
local work_list = require("core.work_list")
local class_index = require("scheduling.class_index")
local dispatch = require("scheduling.dispatch")
local steps = require("jobs.steps")
local task_ranges = require("jobs.task_ranges")
local deletion = require("jobs.deletion")
local reuse = require("jobs.reuse")
local dependents = require("dependencies.dependents")
local task_dependents = require("dependencies.task_dependents")
local operations = require("operations.operations")

local work_handlers = {
  notify_dependents = dependents.notify,
  bind_dependencies = dependents.bind_deferred,
  notify_task_dependents = task_dependents.notify,
  count_upstream_tasks = task_dependents.count_upstream_tasks,
  count_groups = task_dependents.count_groups,
  evaluate_tasks = task_dependents.evaluate_tasks,
  apply_operation = operations.apply,
  resume_step = operations.resume_step,
  reuse_tasks = reuse.apply_chunks,
  erase_job = deletion.erase_job,
}

-- Releases the other tasks of a step whose canaries have succeeded.
function work_handlers.release_tasks(item)
  local step = db.get_step(item.step)
  if not step then return true end
  item.from = task_ranges.apply_transition(step, item.from, step.total, "release")
  steps.update_state(step)
  return item.from == step.total
end

-- Indexes the scheduling classes that a new node or a new configuration has made schedulable.
function work_handlers.reindex_classes(item)
  repeat
    local reply = redis.call("SSCAN", "farm:unschedulable_classes", item.cursor, "COUNT", 20)
    for _, class in ipairs(reply[2]) do
      local step = class_index.get_first_step(class)
      if step and class_index.is_schedulable(step) then
        redis.call("SREM", "farm:unschedulable_classes", class)
        class_index.update_class(class, true)
        dispatch.offer_tasks(step, step.startable_count)
      end
    end
    item.cursor = reply[1]
  until item.cursor == "0" or not work_list.spend_budget(30 * #reply[2])
  return item.cursor == "0"
end

return work_handlers
