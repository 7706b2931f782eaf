-- A node's maintenance window: node.maintenance = {start_at, end_at, reason, has_drained} on the wall clock.
-- The placement rules keep tasks out of the window, and the node's heartbeats drain and resume it.
local db = require("core.db")

local maintenance = {}

-- Returns whether a task with `time_limit`, which may be nil, would run into the window if it started now.
function maintenance.overlaps(window, time_limit)
  return db.now + (time_limit or 0) >= window.start_at and db.now < (window.end_at or math.huge)
end

-- Removes the node's window, and the drain if the window caused it.
function maintenance.cancel(node)
  if node.maintenance and node.maintenance.has_drained then node.drain_reason = nil end
  node.maintenance = nil
end

-- Starts or ends the node's window if that is due. A drain with another cause outlasts the window.
function maintenance.update(node)
  local window = node.maintenance
  if db.now >= (window.end_at or math.huge) then
    maintenance.cancel(node)
  elseif db.now >= window.start_at and not node.drain_reason then
    node.drain_reason, window.has_drained = window.reason, true
  end
  db.mark_dirty(node)
end

return maintenance
