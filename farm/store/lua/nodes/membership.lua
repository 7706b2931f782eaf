-- A node's groups, and the cleanup after a node goes silent or leaves the farm.
local db = require("core.db")
local jobs = require("jobs.jobs")
local history = require("claims.history")
local leases = require("claims.leases")
local available_nodes = require("scheduling.available_nodes")

local membership = {}

-- A node belongs to the groups that it declares and to those in `node_groups`, from the configuration.
function membership.update_groups(node, node_groups)
  node.groups, node.queues = { all = true }, { "node." .. node.name, "group.all" }
  for _, groups in ipairs({ node.declared_groups, node_groups[node.name] or {} }) do
    for _, group in ipairs(groups) do
      if not node.groups[group] then table.insert(node.queues, "group." .. group) end
      node.groups[group] = true
    end
  end
  db.mark_dirty(node)
end

-- Records the node's outstanding releases as lost, so that their jobs can end. With `only_due`, jobs that are
-- still active keep their host state, because the node may return before they end.
local function abandon_releases(node, only_due)
  for id, state in pairs(node.hosted_jobs) do
    if state == "due" or state == "ready" and not only_due then
      local job = db.get_job(id)
      if job.release then
        job.hook_attempt_count = (job.hook_attempt_count or 0) + 1
        local claim = {
          kind = "release", job = job.id, node = node.name, runner = "", serial = 0, revision = 1,
          resources = {}, claimed_at = db.now_microseconds,
        }
        history.add_outcome(claim, 0, job.hook_attempt_count, "lost")
      end
      jobs.set_host_state(job, node, nil)
      jobs.update_state(job)
    end
  end
end

-- Expires the node's overdue claims whose tasks may be rerun or, with `force`, all its claims.
function membership.expire_claims(node, force)
  for _, claim in ipairs(node.claim_count > 0 and db.list_node_claims(node) or {}) do
    if not claim.expired
      and (force or leases.is_overdue(node, claim) and not leases.needs_confirmation(claim)) then
      leases.expire(node, claim)
    end
  end
  abandon_releases(node, not force)
  available_nodes.update(node)
end

-- `state` is "stopped" or "removed".
function membership.deregister_node(node, state)
  node.state, node.consuming, node.reserved_step, node.evicting = state, nil, nil, nil
  membership.expire_claims(node, true)
  redis.call("ZREM", "farm:node_heartbeats", node.name)
  redis.call("DEL", "farm:celery:node." .. node.name)
  redis.call("HDEL", "farm:pending_dispatches", "node." .. node.name)
  db.mark_dirty(node)
end

return membership
