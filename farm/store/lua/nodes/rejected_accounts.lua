-- The accounts that a node of a shared farm cannot run tasks as. A runner rejects one instead of starting
-- its claim, and the node's agent accepts it again once it can be resolved.
local db = require("core.db")
local work_list = require("core.work_list")

local rejected_accounts = {}

local function get_key(job) return job.uid .. ":" .. job.owner end

-- Returns why the node cannot run the job's tasks as their owner, as the predicate of a sentence, or nil.
function rejected_accounts.find_reason(node, job)
  if not job.uid then return "cannot run it, because its owner had no account when the farm became shared" end
  if not node.switches_user then return "must be restarted as root, because the farm has become shared" end
  return node.rejected_accounts and node.rejected_accounts[get_key(job)]
end

function rejected_accounts.add(node, job, reason)
  if not job.uid then return end
  node.rejected_accounts = node.rejected_accounts or {}
  node.rejected_accounts[get_key(job)] = reason
  db.farm.index_version = db.farm.index_version + 1
  db.mark_dirty(db.farm)
  db.mark_dirty(node)
end

function rejected_accounts.remove(node, keys)
  if not (node.rejected_accounts and keys and keys[1]) then return end
  for _, key in ipairs(keys) do node.rejected_accounts[key] = nil end
  if not next(node.rejected_accounts) then node.rejected_accounts = nil end
  db.mark_dirty(node)
  work_list.push({ kind = "reindex_classes", cursor = "0" })
end

return rejected_accounts
