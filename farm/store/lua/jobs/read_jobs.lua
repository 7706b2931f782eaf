#!lua flags=no-writes
-- Reads a consistent snapshot of the requested jobs, or of as many as fit in a short script.
-- Request: jobs (ids).
-- Reply: read_count (ids processed), event_position and completion_position (the last ids of the streams).
--   A second element has, for each job that exists, its hash as stored and the number of its tasks on silent
--   nodes by step id.
local db = require("core.db")
local events = require("core.events")
local liveness = require("nodes.liveness")

local call = redis.call
local MAX_RECORDS = 3000

local silent_nodes, cutoff = {}, db.monotonic - liveness.get_silence_timeout() - 1
for _, name in ipairs(call("ZRANGE", "farm:node_heartbeats", 0, cutoff, "BYSCORE")) do
  silent_nodes[name] = true
end

local jobs, read_count, record_count = {}, 0, 0
for _, id in ipairs(db.request.jobs) do
  local fields = call("HGETALL", "farm:job:" .. id)
  if fields[1] then
    local unknown_counts = {}
    for _, claim in ipairs(next(silent_nodes) and db.list_job_claims(id, silent_nodes) or {}) do
      if claim.kind == "task" and claim.ordinals[1] then db.increment(unknown_counts, claim.step, 1) end
    end
    jobs[#jobs + 1] = { fields, cmsgpack.pack(unknown_counts) }
  end
  read_count, record_count = read_count + 1, record_count + 1 + #fields / 2
  if record_count >= MAX_RECORDS then break end
end
local reply = {
  read_count = read_count, event_position = events.get_last_id("farm:events"),
  completion_position = events.get_last_id("farm:job_completions"),
}
return { cmsgpack.pack(reply), jobs }
