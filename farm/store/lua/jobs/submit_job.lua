#!lua
-- Creates a job atomically. Idempotent by token. Redis rejects the call when it is out of memory.
-- Request: token, revision (of the configuration that was applied to the job), name, owner, key and digest
--   (of --key), metadata (opaque), prepare and release (blob digests), sizes (digest -> length of every blob
--   that the job uses), blobs (digest -> content of those that were not staged), and steps, upstream first:
--   {number, name, total, scheduling, held, begin_at, canaries, call_token (for a step of Python calls),
--   has_task_dependencies, edges = [{source or sibling, condition, per_task, tables}],
--   reused = {key, chunk_count, source_jobs}}.
--   On a shared farm, also the owner's uid.
-- Reply: job, existed (the key matched a job), unschedulable_steps (numbers of the steps that no node that is
--   up could run), completion_position (the last id in "farm:job_completions" before the job existed).
-- Errors: stale_config, staging_expired, not_found (detail: the dependency), key_conflict (detail: the job
--   that has the key), store_full (detail: the message).
local db = require("core.db")
local events = require("core.events")
local space = require("core.space")
local transaction = require("core.transaction")
local tasks = require("jobs.tasks")
local steps = require("jobs.steps")
local reuse = require("jobs.reuse")
local class_index = require("scheduling.class_index")
local dependents = require("dependencies.dependents")
local task_dependents = require("dependencies.task_dependents")
local operations = require("operations.operations")
local submitters = require("calls.submitters")

local call, request, farm = redis.call, db.request, db.farm

local existing_id = call("GET", "farm:submit_token:" .. request.token)
if existing_id then
  return cmsgpack.pack({ job = tonumber(existing_id), work_deferred = true, backlog = farm.backlog })
end
local key = request.key and request.owner .. "\0" .. request.key
local key_record = key and db.get("farm:idempotency_keys", key)
if key_record then
  if key_record.digest ~= request.digest then return db.pack_error("key_conflict", key_record.job) end
  return cmsgpack.pack({ job = key_record.job, existed = true })
end
if request.revision ~= farm.revision then return db.pack_error("stale_config") end
local shortage = space.find_shortage(0)
if shortage then return db.pack_error("store_full", shortage) end
for digest, size in pairs(request.sizes) do
  if not request.blobs[digest] and call("STRLEN", "farm:blob:" .. digest) ~= size then
    return db.pack_error("staging_expired")
  end
end
for _, requested in ipairs(request.steps) do
  for _, edge in ipairs(requested.edges) do
    local upstream_id = edge.source and edge.source:match("^%d+")
    if upstream_id and call("EXISTS", "farm:job:" .. upstream_id) == 0 then
      return db.pack_error("not_found", edge.source)
    end
  end
  local reused = requested.reused
  if reused and call("HLEN", reused.key) ~= reused.chunk_count then
    return db.pack_error("staging_expired")
  end
  for _, source_id in ipairs(reused and reused.source_jobs or {}) do
    if not db.get_job(source_id) then return db.pack_error("staging_expired") end
  end
end

local completion_position = events.get_last_id("farm:job_completions")
farm.last_job_id = farm.last_job_id + 1
db.mark_dirty(farm)
local id, owner = farm.last_job_id, request.owner
local job = db.create("farm:job:" .. id, "job", {
  id = id, name = request.name, owner = owner, key = key, submitted_at = db.now, step_count = #request.steps,
  prepare = request.prepare, release = request.release, cpus = 0, quantum_used = 0,
  uid = request.uid, round_robin_index = class_index.get_last_position(),
  ready_steps = {}, active_counts = {}, fault_counts = {}, hosts = {}, prepare_failed_nodes = {},
})
if not db.get_owner(owner) then
  db.create("farm:owners", owner, { cpus = 0, task_count = 0, quantum_used = 0, round_robin_index = 0 })
end
if key then db.create("farm:idempotency_keys", key, { job = id, digest = request.digest }) end
if request.subscription then
  job.has_subscription = true
  db.create("farm:subscriptions", id, request.subscription)
end
call("SET", "farm:submit_token:" .. request.token, id, "EX", 3600)
call("HSET", "farm:job:" .. id, "metadata", request.metadata)
call("ZADD", "farm:active_jobs", id, id)
call("ZADD", "farm:jobs:" .. owner, id, id)
call("ZADD", "farm:job_names:" .. owner, 0, job.name .. "\0" .. string.format("%012d", id))
for digest in pairs(request.sizes) do
  if call("HINCRBY", "farm:blob_refcounts", digest, 1) == 1 then
    local blob = request.blobs[digest]
    if blob then call("SET", "farm:blob:" .. digest, blob) else call("PERSIST", "farm:blob:" .. digest) end
  end
  call("SADD", "farm:job_blobs:" .. id, digest)
end

local function create_step(requested)
  local step_id, total = id .. ":" .. requested.number, requested.total
  local code = requested.has_task_dependencies and "w" or "q"
  -- With canaries, every task starts held, and only the canaries are released below.
  if requested.canaries then code = code:upper() end
  local step = db.create("farm:job:" .. id, step_id, {
    id = step_id, job = id, number = requested.number, name = requested.name, owner = owner,
    total = total, default_code = code, counts = { [code] = total }, view = "open",
    cursor = code == "q" and 0 or math.ceil(total / PAGE_SIZE), revision = 0, claim_count = 0,
    startable_count = 0, blocker_count = 0, broken_dependencies = {}, held = requested.held,
    canaries = requested.canaries, has_hooks = (job.prepare or job.release) and true,
    task_dependencies = requested.has_task_dependencies and {},
  })
  if requested.call_token then
    step.call_token, step.counts = requested.call_token, {}
    submitters.open_step(step)
  end
  operations.set_scheduling(step, requested.scheduling)
  for _, ordinal in ipairs(requested.canaries or {}) do tasks.apply_transition(step, ordinal, "release") end
  if requested.begin_at then operations.set_begin_time(step, requested.begin_at) end
  local step_dependencies = {}
  for _, edge in ipairs(requested.edges) do
    local source = edge.source or id .. ":" .. edge.sibling
    if edge.per_task then
      task_dependents.bind(step, db.get_step(source), edge.condition, edge.tables)
    else
      table.insert(step_dependencies, { source, edge.condition })
    end
  end
  dependents.bind(step, step_dependencies)
  if requested.reused then reuse.schedule_chunks(step, requested.reused) end
  steps.update_state(step)
  return step
end

-- This placeholder keeps the job active until its last step is created, in case earlier ones are all skipped.
job.active_counts.waiting = 1
local unschedulable_steps, is_schedulable = {}, {}
for index, requested in ipairs(request.steps) do
  if index == #request.steps then db.increment(job.active_counts, "waiting", -1) end
  local step = create_step(requested)
  local class = step.scheduling_class
  if is_schedulable[class] == nil then is_schedulable[class] = class_index.is_schedulable(step, true) end
  if not is_schedulable[class] then table.insert(unschedulable_steps, step.number) end
end
return transaction.commit({
  job = id, unschedulable_steps = unschedulable_steps, completion_position = completion_position,
})
