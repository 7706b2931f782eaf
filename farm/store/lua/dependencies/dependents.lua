-- Dependencies of a step on a whole job or step, the source. "farm:dependents:SOURCE" lists the edges.
-- Each edge stores its last status, so evaluating it again is idempotent.
local db = require("core.db")
local work_list = require("core.work_list")
local steps = require("jobs.steps")
local step_summary = require("jobs.step_summary")

local dependents = {}

local BIND_CHUNK_SIZE, NOTIFY_CHUNK_SIZE = 100, 16

-- Returns the job or step with the id `source`, and whether it has ended.
local function get_source(source)
  if source:find(":") then
    local step = db.get_step(source)
    return step, step and not step.active_state
  end
  local job = db.get_job(source)
  return job, job and job.ended_at ~= nil
end

-- Returns "blocked", "met", or the upstream result because of which the condition can never be met.
local function compute_status(edge, downstream)
  local upstream, has_ended = get_source(edge.source)
  if edge.condition == "any" then return has_ended and "met" or "blocked" end
  if edge.condition == "start" then
    -- The condition stays met if a task of the source is requeued.
    return (edge.status == "met" or has_ended or step_summary.has_started(upstream)) and "met" or "blocked"
  end
  if edge.condition == "first_start" then
    return upstream.started_at and "met" or has_ended and (upstream.fault or "met") or "blocked"
  end
  local cause
  if edge.condition == "ok" then
    if not upstream.fault then return has_ended and "met" or "blocked" end
    cause = upstream.fault
  elseif not has_ended then
    return "blocked"
  elseif upstream.fault == "failed" then
    return "met"
  else
    cause = upstream.fault or "unneeded"
  end
  -- "unneeded" applies only within a job. A step that is skipped because of another job counts as skipped.
  if cause == "unneeded" and upstream.job ~= downstream.job then
    return upstream.fault and "skipped" or "succeeded"
  end
  return cause
end

-- Returns whether the edge's status has changed.
local function update_edge(edge, downstream)
  local old_status, status = edge.status, compute_status(edge, downstream)
  if old_status == status then return false end
  if old_status == "blocked" then downstream.blocker_count = downstream.blocker_count - 1 end
  if status == "blocked" then downstream.blocker_count = downstream.blocker_count + 1 end
  local is_broken = status ~= "met" and status ~= "blocked"
  downstream.broken_dependencies[edge.source .. " " .. edge.condition] = is_broken and status or nil
  edge.status = status
  return true
end

local function add_edge(downstream, source, condition)
  local edge = { source = source, downstream = downstream.id, condition = condition }
  local upstream = get_source(source)
  upstream.has_dependents = true
  if condition == "start" then upstream.has_start_dependents = true end
  db.mark_dirty(upstream)
  update_edge(edge, downstream)
  redis.call("RPUSH", "farm:dependents:" .. source, cmsgpack.pack(edge))
end

-- `edges` is a list of {source, condition}. Those that exceed the budget are bound through the work list, and
-- block the step until then. Their sources cannot be purged meanwhile, as a purge requires an empty list.
function dependents.bind(downstream, edges)
  local bound_count = 0
  while bound_count < math.min(#edges, BIND_CHUNK_SIZE) and work_list.spend_budget(8) do
    bound_count = bound_count + 1
    add_edge(downstream, unpack(edges[bound_count]))
  end
  for index = bound_count + 1, #edges, BIND_CHUNK_SIZE do
    downstream.blocker_count = downstream.blocker_count + 1
    local chunk = { unpack(edges, index, math.min(#edges, index + BIND_CHUNK_SIZE - 1)) }
    work_list.push({ kind = "bind_dependencies", downstream = downstream.id, edges = chunk })
  end
end

function dependents.bind_deferred(item)
  local downstream = db.get_step(item.downstream)
  for _, edge in ipairs(item.edges) do add_edge(downstream, unpack(edge)) end
  downstream.blocker_count = downstream.blocker_count - 1
  steps.update_state(downstream)
  work_list.spend_budget(8 * #item.edges)
  return true
end

-- Updates the edges of item.source, from item.index on.
function dependents.notify(item)
  if not get_source(item.source) then return true end
  local key = "farm:dependents:" .. item.source
  repeat
    local chunk = redis.call("LRANGE", key, item.index, item.index + NOTIFY_CHUNK_SIZE - 1)
    for _, packed in ipairs(chunk) do
      local edge = cmsgpack.unpack(packed)
      local downstream = db.get_step(edge.downstream)
      if downstream and update_edge(edge, downstream) then
        redis.call("LSET", key, item.index, cmsgpack.pack(edge))
        steps.update_state(downstream)
      end
      item.index = item.index + 1
    end
    local has_budget = work_list.spend_budget(40 * #chunk)
    if #chunk < NOTIFY_CHUNK_SIZE then return true end
  until not has_budget
  return false
end

return dependents
