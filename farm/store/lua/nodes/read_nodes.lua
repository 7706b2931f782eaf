#!lua flags=no-writes
-- Reads a consistent snapshot of nodes and their claims, or of as many as fit in a short script.
-- Request: names (absent for all nodes).
-- Reply: nodes (each record, with wall-clock times and the additional fields silent, claims, reserved_for and
--   step_names), remaining (the names that did not fit).
local db = require("core.db")
local liveness = require("nodes.liveness")
local placement = require("scheduling.placement")

local MAX_CLAIMS = 2000

local function describe_node(node)
  local reserved_step = placement.get_reserved_step(node)
  node.silent, node.claims = liveness.is_silent(node), db.list_node_claims(node)
  node.reserved_for = reserved_step and reserved_step.id
  local clock_offset = db.monotonic - db.now
  node.last_heartbeat_at = node.last_heartbeat_at - clock_offset
  node.expires_at = node.expires_at and node.expires_at - clock_offset
  node.step_names = {}
  for _, claim in ipairs(node.claims) do
    local step = claim.step and db.get_step(claim.step)
    if step then node.step_names[step.id] = step.name end
  end
  if reserved_step then node.step_names[reserved_step.id] = reserved_step.name end
  return node
end

local requested, nodes, remaining, claim_count = db.request.names and {} or db.list_nodes(), {}, {}, 0
for _, name in ipairs(db.request.names or {}) do requested[#requested + 1] = db.get_node(name) end
for _, node in ipairs(requested) do
  if claim_count < MAX_CLAIMS then
    nodes[#nodes + 1], claim_count = describe_node(node), claim_count + node.claim_count
  else
    remaining[#remaining + 1] = node.name
  end
end
return cmsgpack.pack({ nodes = nodes, remaining = remaining })
