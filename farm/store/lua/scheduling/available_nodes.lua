-- The index of nodes that accept work and have a free slot, ordered by load.
local db = require("core.db")
local liveness = require("nodes.liveness")
local placement = require("scheduling.placement")

local available_nodes = {}

-- Returns the fraction of the node's CPUs that are allocated.
function available_nodes.get_load(node)
  return (node.used.cpus or 0) / node.capacity.cpus
end

function available_nodes.update(node)
  local load = available_nodes.get_load(node)
  local score = liveness.is_accepting(node) and node.consuming and load < 1 and load or nil
  if score == node.indexed_load then return end
  if score then
    redis.call("ZADD", "farm:available_nodes", score, node.name)
  else
    redis.call("ZREM", "farm:available_nodes", node.name)
  end
  node.indexed_load = score
  db.mark_dirty(node)
end

-- Yields each node that could start tasks of the step, least loaded first, with the number that fit.
function available_nodes.iterate(step)
  local pinned_name = step.queue:match("^node%.(.*)")
  local names = pinned_name and { pinned_name } or redis.call("ZRANGE", "farm:available_nodes", 0, -1)
  local index = 0
  return function()
    while names[index + 1] do
      index = index + 1
      local node = db.get_node(names[index])
      local is_available = node and node.consuming and liveness.is_accepting(node)
      local count = is_available and placement.count_fitting(node, step) or 0
      if count > 0 then return node, count end
    end
  end
end

-- Returns whether the step has --spread and could start on a less loaded node than `node`.
function available_nodes.has_better_node(node, step)
  if not step.requirements.spread then return false end
  for other in available_nodes.iterate(step) do
    if other ~= node then return available_nodes.get_load(other) < available_nodes.get_load(node) end
  end
  return false
end

return available_nodes
