#!lua flags=allow-oom
-- Replaces the farm-wide configuration.
-- Request: config (opaque), settings (a FarmSettings, which replaces the farm record's),
--   node_groups (node name -> groups), revision (on which the change is based; absent to replace the
--   configuration unconditionally).
-- Reply: revision.
-- Errors: stale_config.
local db = require("core.db")
local work_list = require("core.work_list")
local membership = require("nodes.membership")
local jobs = require("jobs.jobs")
local transaction = require("core.transaction")

local request, farm = db.request, db.farm
if request.revision and request.revision ~= farm.revision then return db.pack_error("stale_config") end

local enabled_at = farm.fair_share and farm.fair_share.enabled_at or db.monotonic
if request.settings.fair_share then request.settings.fair_share.enabled_at = enabled_at end
farm.quotas, farm.fair_share, farm.task_scripts, farm.health_check = nil, nil, nil, nil
for name, value in pairs(request.settings) do farm[name] = value end
farm.revision, farm.index_version = farm.revision + 1, farm.index_version + 1
db.mark_dirty(farm)
redis.call("HSET", "farm:meta", "config", request.config, "node_groups", cmsgpack.pack(request.node_groups))
for _, node in ipairs(db.list_nodes()) do
  membership.update_groups(node, request.node_groups)
  jobs.nodes_to_fill[node] = true
end
work_list.push({ kind = "reindex_classes", cursor = "0" })
return transaction.commit({ revision = farm.revision })
