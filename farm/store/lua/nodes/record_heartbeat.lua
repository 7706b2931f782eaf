#!lua flags=allow-oom
-- Records a node's heartbeat, does the farm's timed work, and replaces lost dispatch messages.
-- Request: node, instance, consuming (its Celery worker consumes the queues), worker_pid.
--   accepted_accounts: the keys of the node's rejected_accounts that it can use again.
-- Reply: state, queues, claim_count, idle (no claim and no due release), recalled (runner -> serial),
--   purge_count, lease, sequence (decreases only if the store was restored to an earlier state),
--   rejected_accounts, restart_requested, health_check (absent while the node is drained),
--   drains_backlog (this node should repeat its heartbeat to drain the work list).
-- Errors: unknown_node (this instance is not registered under the name).
local db = require("core.db")
local timed_work = require("core.timed_work")
local transaction = require("core.transaction")
local dispatch = require("scheduling.dispatch")
local selection = require("scheduling.selection")
local preemption = require("scheduling.preemption")
local rejected_accounts = require("nodes.rejected_accounts")
local maintenance = require("nodes.maintenance")

local call, request, farm = redis.call, db.request, db.farm
local node = db.get_node(request.node)
if not node or node.instance ~= request.instance then return db.pack_error("unknown_node") end

timed_work.record_contact()
if node.state == "up" or node.state == "stopping" then
  node.last_heartbeat_at = db.monotonic
  node.consuming, node.worker_pid = request.consuming or nil, request.worker_pid
  db.mark_dirty(node)
  call("ZADD", "farm:node_heartbeats", db.monotonic, node.name)
end
if node.maintenance then maintenance.update(node) end
rejected_accounts.remove(node, request.accepted_accounts)

local drains_backlog = timed_work.run(node.name)
for _, queue in ipairs(node.queues) do dispatch.reconcile_pending(queue) end
if node.preemptible_count then preemption.preempt_tasks(node) end
selection.fill_node(node, true)
return transaction.commit({
  state = node.state, queues = node.queues, claim_count = node.claim_count, recalled = node.recalled,
  idle = node.claim_count == 0 and not selection.find_due_release(node), purge_count = farm.purge_count,
  lease = farm.lease, sequence = farm.dispatch_count + farm.index_version,
  drains_backlog = drains_backlog, restart_requested = node.state == "up" and node.restart_requested or nil,
  health_check = not node.drain_reason and farm.health_check or nil,
  rejected_accounts = node.rejected_accounts,
}, node)
