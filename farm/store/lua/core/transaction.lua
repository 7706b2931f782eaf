-- The last phase of every script that changes state: follow-up work, dispatch messages, then the writes.
local db = require("core.db")
local events = require("core.events")
local work_list = require("core.work_list")
local tasks = require("jobs.tasks")
local available_nodes = require("scheduling.available_nodes")
local class_index = require("scheduling.class_index")
local dispatch = require("scheduling.dispatch")
local jobs = require("jobs.jobs")
local history = require("claims.history")
local selection = require("scheduling.selection")
local work_handlers = require("core.work_handlers")

local transaction = {}

function transaction.run_work(include_backlog)
  work_list.run(work_handlers, include_backlog)
end

-- Writes all changes and returns the packed `reply`. `node` is a node whose free capacity may have changed.
-- Adds two reply fields: backlog (the work list is not empty) and work_deferred (this script added to it).
function transaction.commit(reply, node)
  transaction.run_work()
  if node then available_nodes.update(node) end
  dispatch.flush()
  if node then jobs.nodes_to_fill[node] = true end
  for node_to_fill in pairs(jobs.nodes_to_fill) do selection.fill_node(node_to_fill) end
  class_index.update_ranks()
  jobs.flush()
  tasks.flush()
  history.flush()
  reply.work_deferred = work_list.flush() or reply.work_deferred
  events.flush()
  db.flush()
  reply.backlog = db.farm.backlog
  return cmsgpack.pack(reply)
end

return transaction
