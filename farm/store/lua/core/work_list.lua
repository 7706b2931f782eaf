-- Follow-up work, and the budget that keeps each script short. Items that exceed the budget are appended
-- to a durable list, the backlog, which later calls drain.
-- Every item derives its effect from the current state, so it is safe to run one twice or late.
local db = require("core.db")

local work_list = {}

-- One unit costs about as much as one task transition. The whole budget takes about 20 ms.
local BUDGET = 8000
local budget, queue, head
reset_per_call(function() budget, queue, head = BUDGET, {}, 1 end)

-- item.kind selects a function of core/work_handlers.lua.
function work_list.push(item)
  queue[#queue + 1] = item
end

-- Returns whether any budget remains.
function work_list.spend_budget(units)
  budget = budget - units
  return budget > 0
end

-- Runs items until none remains or the budget is spent. With `include_backlog`, stored items run first.
-- A handler returns true when its item is complete. Otherwise it has saved its position in the item.
function work_list.run(handlers, include_backlog)
  local farm = db.farm
  while budget > 0 do
    local item, from_backlog = queue[head], false
    if include_backlog and farm.backlog then
      local packed = redis.call("LPOP", "farm:work_list")
      if packed then
        item, from_backlog = cmsgpack.unpack(packed), true
      else
        farm.backlog, farm.backlog_node_until = nil, nil
      end
      db.mark_dirty(farm)
    end
    if not item then return end
    budget = budget - 4
    if handlers[item.kind](item) then
      if not from_backlog then head = head + 1 end
    elseif from_backlog then
      redis.call("LPUSH", "farm:work_list", cmsgpack.pack(item))
    end
  end
end

-- Appends this script's unfinished items to the backlog. Returns true if there were any.
function work_list.flush()
  if not queue[head] then return nil end
  for index = head, #queue do
    redis.call("RPUSH", "farm:work_list", cmsgpack.pack(queue[index]))
  end
  -- A runner does not drain the backlog, so its node is asked for an immediate heartbeat, which does.
  if not db.farm.backlog and db.request.node then
    redis.call("PUBLISH", CHANNEL_PREFIX .. db.request.node, cmsgpack.pack({ type = "heartbeat" }))
  end
  db.farm.backlog = true
  db.mark_dirty(db.farm)
  return true
end

return work_list
