-- Derives from a node's heartbeats whether it is reachable and accepts work.
local db = require("core.db")

local liveness = {}

-- Returns the milliseconds without a heartbeat after which a node is silent and its tasks are unknown.
function liveness.get_silence_timeout()
  return math.min(10000, db.farm.lease / 2)
end

-- last_heartbeat_at is in the future only if the clock was stepped back and no node has sent one since.
function liveness.is_silent(node)
  return math.abs(db.monotonic - node.last_heartbeat_at) > liveness.get_silence_timeout()
end

function liveness.is_accepting(node)
  return node.state == "up" and not node.drain_reason and not liveness.is_silent(node)
end

return liveness
