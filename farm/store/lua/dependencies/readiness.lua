-- Decides whether a task's upstream tasks let it start.
-- An edge either pairs equal ordinals, or has four tables that describe join groups
-- (farm/model/job/pairing.py). An edge with tables stores the last status of each upstream task and the
-- counts of met and broken members of each group, so that a task counts once however often it is retried.
local db = require("core.db")
local work_list = require("core.work_list")
local tasks = require("jobs.tasks")

local readiness = {}

local call = redis.call
-- BLOCKED is a zero byte, because SETRANGE pads "farm:dependency_states:EDGE" with those.
local BLOCKED, MET, BROKEN = "\0", "m", "b"
local STATUSES = {
  ok = { succeeded = MET, failed = BROKEN, cancelled = BROKEN, skipped = BROKEN },
  any = { succeeded = MET, failed = MET, cancelled = MET, skipped = MET },
  start = { running = MET, succeeded = MET, failed = MET, cancelled = MET, skipped = MET },
  fail = { succeeded = BROKEN, failed = MET, cancelled = BROKEN, skipped = BROKEN },
}
local STATUS_TRANSITIONS = { [BLOCKED] = "block", [MET] = "unblock", [BROKEN] = "skip" }

-- A smaller fan-out is processed inline, so that the work list never holds one item per task.
local MAX_INLINE_FAN_OUT = 100

-- Returns row `index` of a table of `width` 32-bit integers per row. A row after the end reads as zeros.
local function read_row(key, index, width)
  local bytes = call("GETRANGE", key, index * width * 4, (index + 1) * width * 4 - 1)
  return struct.unpack("<" .. ("i4"):rep(width), bytes .. ("\0"):rep(width * 4 - #bytes))
end

local function read_table_row(edge, table_name, index, width)
  return read_row("farm:blob:" .. edge.tables[table_name], index, width)
end

function readiness.get_member(edge, index)
  return read_table_row(edge, "members", index, 1)
end

local function get_task_status(edge, upstream, ordinal)
  return STATUSES[edge.condition][tasks.get_state(upstream, ordinal)] or BLOCKED
end

local function get_group_status(size, met_count, broken_count)
  return broken_count > 0 and BROKEN or met_count == size and MET or BLOCKED
end

-- The next three functions return whether budget remains.

-- Blocks, unblocks or skips a task according to all its incoming edges.
function readiness.evaluate_task(downstream, ordinal)
  local task_status, edges = MET, downstream.task_dependencies or {}
  for _, edge in ipairs(edges) do
    local status
    if edge.tables then
      local group = read_table_row(edge, "downstream", ordinal, 1)
      local size = read_table_row(edge, "groups", group, 3)
      status = get_group_status(size, read_row("farm:dependency_counts:" .. edge.id, group, 2))
      work_list.spend_budget(4)
    else
      local upstream = db.get_step(edge.upstream)
      -- A purged upstream step can no longer change, so a skipped task stays skipped and any other is met.
      status = upstream and get_task_status(edge, upstream, ordinal)
        or tasks.get_code(downstream, ordinal):lower() == "k" and BROKEN or MET
    end
    if status == BROKEN then task_status = BROKEN; break end
    if status == BLOCKED then task_status = BLOCKED end
  end
  tasks.apply_transition(downstream, ordinal, STATUS_TRANSITIONS[task_status])
  return work_list.spend_budget(1 + #edges)
end

-- Updates a group's counts for one upstream task's change of status, and evaluates its members if needed.
function readiness.update_group(edge, downstream, group, old_status, new_status)
  local key = "farm:dependency_counts:" .. edge.id
  local size, offset, member_count = read_table_row(edge, "groups", group, 3)
  local old_met, old_broken = read_row(key, group, 2)
  -- Two changes of one task may be counted in either order, so a count can be negative temporarily.
  local met = old_met + (new_status == MET and 1 or 0) - (old_status == MET and 1 or 0)
  local broken = old_broken + (new_status == BROKEN and 1 or 0) - (old_status == BROKEN and 1 or 0)
  call("SETRANGE", key, group * 8, struct.pack("<i4i4", met, broken))
  local has_changed = get_group_status(size, old_met, old_broken) ~= get_group_status(size, met, broken)
  if has_changed and not downstream.closed then
    local stop = offset + member_count
    if member_count > MAX_INLINE_FAN_OUT then
      work_list.push({
        kind = "evaluate_tasks", downstream = edge.downstream, edge = edge, from = offset, to = stop,
      })
    else
      for index = offset, stop - 1 do
        readiness.evaluate_task(downstream, readiness.get_member(edge, index))
      end
    end
  end
  return work_list.spend_budget(6)
end

-- If an upstream task's status differs from the stored one, updates each of its groups.
function readiness.count_upstream_task(edge, upstream, downstream, ordinal)
  local key = "farm:dependency_states:" .. edge.id
  local old_status, status = call("GETRANGE", key, ordinal, ordinal), get_task_status(edge, upstream, ordinal)
  if old_status == status or old_status == "" and status == BLOCKED then return work_list.spend_budget(2) end
  local first_group, group_count = read_table_row(edge, "upstream", ordinal, 2)
  if group_count == 0 then return work_list.spend_budget(3) end
  call("SETRANGE", key, ordinal, status)
  local stop = first_group + group_count
  if group_count > MAX_INLINE_FAN_OUT then
    work_list.push({
      kind = "count_groups", edge = edge, from = first_group, to = stop, old = old_status, new = status,
    })
  else
    for group = first_group, stop - 1 do
      readiness.update_group(edge, downstream, group, old_status, status)
    end
  end
  return work_list.spend_budget(5)
end

return readiness
