#!lua flags=allow-oom
-- Records the uid of jobs from before the conversion, or makes the farm a shared one. Idempotent.
-- Request: either uid and jobs (ids), or neither, which sets the mode. No script clears the mode.
-- Errors: node_alive (detail: a node that has not stopped, and would run any user's task as its own user).
local db = require("core.db")
local liveness = require("nodes.liveness")
local transaction = require("core.transaction")

local request, farm = db.request, db.farm
for _, id in ipairs(request.jobs or {}) do
  local job = db.get_job(id)
  if job and not job.uid then
    job.uid = request.uid
    db.mark_dirty(job)
  end
end
if not request.jobs and not farm.shared then
  for _, node in ipairs(db.list_nodes()) do
    if node.state ~= "stopped" and node.state ~= "removed" and not liveness.is_silent(node) then
      return db.pack_error("node_alive", node.name)
    end
  end
  farm.shared = true
  db.mark_dirty(farm)
end
return transaction.commit({})
