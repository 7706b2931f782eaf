#!lua flags=no-writes
-- Evaluates the placement rules for a step on a new node of each pool, for `farm why`.
-- Request: step (id), templates.
-- Reply: mismatches: [{pool, reason, detail}], for the pools that cannot run the step.
local db = require("core.db")
local virtual_nodes = require("autoscaling.virtual_nodes")

local step, mismatches = db.get_step(db.request.step), {}
for _, template in ipairs(step and db.request.templates or {}) do
  local reason, detail = virtual_nodes.find_mismatch(template, step)
  if reason then table.insert(mismatches, { pool = template.pool, reason = reason, detail = detail }) end
end
return cmsgpack.pack({ mismatches = mismatches })
