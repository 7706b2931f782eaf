#!lua flags=allow-oom
-- Registers a new or restarted node. Idempotent.
-- Request: node (name), instance (the id of its state directory), host, pid, log_directory, capacity, gpus,
--   groups, version, switches_user, uses_cgroups, lifetime (milliseconds; optional).
-- Reply: queues (the Celery queues that the node must consume).
-- Errors: name_in_use (detail: the host of another instance that is alive or may still be running tasks).
local db = require("core.db")
local work_list = require("core.work_list")
local transaction = require("core.transaction")
local liveness = require("nodes.liveness")
local membership = require("nodes.membership")

local request = db.request
local node = db.get_node(request.node)
if node and node.instance ~= request.instance and node.state ~= "stopped" and node.state ~= "removed" then
  if not liveness.is_silent(node) then return db.pack_error("name_in_use", node.host) end
  for _, claim in ipairs(db.list_node_claims(node)) do
    if not claim.expired and db.monotonic <= claim.expires_at then
      return db.pack_error("name_in_use", node.host)
    end
  end
  membership.expire_claims(node, true)
end

node = node or db.create("farm:nodes", request.node, {
  name = request.node, claim_count = 0, used = {}, tags = {}, busy_gpus = {}, hosted_jobs = {}, recalled = {},
})
if node.state == "removed" then node.drain_reason, node.maintenance = nil, nil end
if node.instance and node.instance ~= request.instance then node.replaced_at = db.now end
node.instance, node.host, node.pid = request.instance, request.host, request.pid
node.log_directory, node.capacity, node.gpus = request.log_directory, request.capacity, request.gpus
node.declared_groups, node.state, node.last_heartbeat_at = request.groups, "up", db.monotonic
node.expires_at = request.lifetime and db.monotonic + request.lifetime
node.version, node.restart_requested = request.version, nil
node.consuming, node.evicting, node.worker_pid = nil, nil, nil
node.switches_user, node.uses_cgroups = request.switches_user or nil, request.uses_cgroups or nil
node.rejected_accounts = nil
membership.update_groups(node, db.get("farm:meta", "node_groups") or {})
-- Written at once, because reindex_classes finds the nodes by the fields of this hash.
redis.call("HSET", "farm:nodes", node.name, cmsgpack.pack(node))
redis.call("ZADD", "farm:node_heartbeats", db.monotonic, node.name)
work_list.push({ kind = "reindex_classes", cursor = "0" })
return transaction.commit({ queues = node.queues }, node)
