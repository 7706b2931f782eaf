#!lua flags=allow-oom
-- Drains, resumes, stops or removes a node.
-- Request: name, and action:
--   "drain" (with reason, and age: the milliseconds since the reason arose; ignored if resumed since then);
--   "schedule" (a maintenance window, with reason, start_at and end_at, which replaces the previous one);
--   "resume" (ends a drain or, if there is none, cancels the scheduled window);
--   "stop" (once its tasks have ended); "evict" (requeue its tasks, then stop);
--   "restart" (with its tasks kept); "leave" (sent by the node as it exits); "remove".
-- Errors: unknown_node, node_alive (only a stopped or silent node can be removed).
local db = require("core.db")
local transaction = require("core.transaction")
local jobs = require("jobs.jobs")
local liveness = require("nodes.liveness")
local health = require("nodes.health")
local maintenance = require("nodes.maintenance")
local membership = require("nodes.membership")

local request = db.request
local action, node = request.action, db.get_node(request.name)
if not node or node.state == "removed" then return db.pack_error("unknown_node") end

if action == "drain" then
  if db.monotonic - request.age >= (node.resumed_at or 0) then
    node.drain_reason = request.reason
    if node.maintenance then node.maintenance.has_drained = nil end
  end
elseif action == "schedule" then
  maintenance.cancel(node)
  node.maintenance =
    { start_at = request.start_at or db.now, end_at = request.end_at, reason = request.reason }
  maintenance.update(node)
elseif action == "resume" then
  if node.maintenance and (not node.drain_reason or db.now >= node.maintenance.start_at) then
    maintenance.cancel(node)
  end
  node.drain_reason, node.resumed_at = nil, db.monotonic
  health.reset_failures(node)
elseif action == "restart" then
  node.restart_requested = true
elseif action == "leave" then
  membership.deregister_node(node, "stopped")
elseif action == "remove" then
  if node.state ~= "stopped" and not liveness.is_silent(node) then return db.pack_error("node_alive") end
  membership.deregister_node(node, "removed")
elseif node.state ~= "stopped" then
  node.state = "stopping"
  if action == "evict" then
    node.evicting = true
    for _, claim in ipairs(db.list_node_claims(node)) do jobs.recall_claim(claim) end
  end
end
db.mark_dirty(node)
redis.call("PUBLISH", CHANNEL_PREFIX .. node.name, cmsgpack.pack({ type = "heartbeat" }))
return transaction.commit({}, node)
