-- Dependencies between individual tasks: creates their edges, and handles the work items that propagate a
-- change along them. Through join groups, a change passes up to four stages:
-- notify_task_dependents -> count_upstream_tasks -> count_groups -> evaluate_tasks.
local db = require("core.db")
local work_list = require("core.work_list")
local steps = require("jobs.steps")
local readiness = require("dependencies.readiness")

local task_dependents = {}

-- Calls `visit` for each index in [item.from, item.to) while it returns that budget remains.
local function process_range(item, downstream, visit)
  repeat
    local has_budget = visit(item.from)
    item.from = item.from + 1
  until not has_budget or item.from == item.to
  steps.update_state(downstream)
  return item.from == item.to
end

-- The range holds upstream ordinals.
function task_dependents.count_upstream_tasks(item)
  local upstream, downstream = db.get_step(item.edge.upstream), db.get_step(item.edge.downstream)
  if not upstream or not downstream then return true end
  return process_range(item, downstream, function(ordinal)
    return readiness.count_upstream_task(item.edge, upstream, downstream, ordinal)
  end)
end

-- The range holds the join groups of one upstream task, whose status went from item.old to item.new.
function task_dependents.count_groups(item)
  local downstream = db.get_step(item.edge.downstream)
  if not downstream then return true end
  return process_range(item, downstream, function(group)
    return readiness.update_group(item.edge, downstream, group, item.old, item.new)
  end)
end

-- The range holds downstream ordinals or, if item.edge is given, rows of that edge's `members` table.
function task_dependents.evaluate_tasks(item)
  local downstream = db.get_step(item.downstream)
  if not downstream or downstream.closed then return true end
  return process_range(item, downstream, function(index)
    return readiness.evaluate_task(downstream, item.edge and readiness.get_member(item.edge, index) or index)
  end)
end

local function propagate_range(edge, from, to)
  if edge.tables then
    -- The table has 8 bytes per upstream task, and no task after its end has a dependent.
    to = math.min(to, redis.call("STRLEN", "farm:blob:" .. edge.tables.upstream) / 8)
    if from < to then work_list.push({ kind = "count_upstream_tasks", edge = edge, from = from, to = to }) end
  else
    work_list.push({ kind = "evaluate_tasks", downstream = edge.downstream, from = from, to = to })
  end
end

-- Propagates item.ranges, the changed tasks of item.step, along its outgoing edges from item.index on.
function task_dependents.notify(item)
  repeat
    local packed = redis.call("LINDEX", "farm:task_dependents:" .. item.step, item.index)
    if not packed then return true end
    local edge = cmsgpack.unpack(packed)
    for _, range in ipairs(item.ranges) do propagate_range(edge, range[1], range[2]) end
    item.index = item.index + 1
  until not work_list.spend_budget(4 + 2 * #item.ranges)
  return false
end

function task_dependents.bind(downstream, upstream, condition, tables)
  local edge = {
    id = downstream.id .. ":" .. #downstream.task_dependencies,
    upstream = upstream.id, downstream = downstream.id, condition = condition, tables = tables,
  }
  table.insert(downstream.task_dependencies, edge)
  upstream.has_task_dependents = true
  if condition == "start" then upstream.has_start_dependents = true end
  db.mark_dirty(upstream)
  redis.call("RPUSH", "farm:task_dependents:" .. upstream.id, cmsgpack.pack(edge))
  if upstream.fault or upstream.counts.s or condition == "start" then
    propagate_range(edge, 0, upstream.total)
  end
end

return task_dependents
