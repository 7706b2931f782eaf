-- Derives a job's state from its steps and from the nodes on which its node release has yet to finish.
local db = require("core.db")
local events = require("core.events")
local work_list = require("core.work_list")
local notifications = require("jobs.notifications")

local jobs = {}

-- jobs.nodes_to_fill is the set of nodes that transaction.commit checks for work that they could start.
local is_updated, updated_jobs
reset_per_call(function() is_updated, updated_jobs, jobs.nodes_to_fill = {}, {}, {} end)

-- Tells the claim's runner to renew its lease immediately, so that it gets a new decision from the store.
function jobs.recall_claim(claim)
  local node = db.get_node(claim.node)
  node.recalled[claim.runner] = claim.serial
  db.mark_dirty(node)
  local message = { type = "recall", runner = claim.runner }
  redis.call("PUBLISH", CHANNEL_PREFIX .. node.name, cmsgpack.pack(message))
end

-- Notifies the dependents of `source`, a job or step, if its fault, `has_ended` or `has_started` has changed.
function jobs.notify_dependents(source, has_ended, has_started)
  local state = (source.fault or "") .. (has_ended and "." or has_started and "^" or "")
  if state == (source.notified_state or "") then return end
  source.notified_state = state
  if source.has_dependents then
    work_list.push({ kind = "notify_dependents", source = tostring(source.id), index = 0 })
  end
end

-- Sets the progress of the job's node prepare and node release on `node`, in both records.
-- `state` advances through "preparing", "ready", "due" (the release must run), "releasing" and nil.
function jobs.set_host_state(job, node, state)
  job.hosts[node.name], node.hosted_jobs[tostring(job.id)] = state, state
  db.mark_dirty(job)
  db.mark_dirty(node)
end

local function release_hosts(job)
  for name, state in pairs(job.hosts) do
    local node = db.get_node(name)
    if state == "ready" then
      jobs.set_host_state(job, node, job.release and "due" or nil)
      jobs.nodes_to_fill[node] = true
    elseif state == "preparing" then
      for _, claim in ipairs(db.list_job_claims(job.id)) do
        if claim.node == name then jobs.recall_claim(claim) end
      end
    end
  end
end

local function find_first_key(counts, first, second, third, default)
  return counts[first] and first or counts[second] and second or counts[third] and third or default
end

-- Call this after changing the job's active_counts, fault_counts, cancelled or hosts.
function jobs.update_state(job)
  local is_active = next(job.active_counts)
  if not is_active then release_hosts(job) end
  local has_ended = not is_active and not next(job.hosts)
  local fault_counts = job.fault_counts
  job.fault = job.cancelled and fault_counts.cancelled and "cancelled"
    or find_first_key(fault_counts, "failed", "cancelled", "skipped")
  if has_ended ~= (job.ended_at ~= nil) then
    job.ended_at = has_ended and db.now or nil
    if has_ended then
      redis.call("ZREM", "farm:active_jobs", job.id)
      events.wake_waiters(job)
    else
      redis.call("ZADD", "farm:active_jobs", job.id, job.id)
    end
  end
  jobs.notify_dependents(job, has_ended, job.has_dependents and job.started_at)
  db.mark_dirty(job)
  if not is_updated[job] then is_updated[job], updated_jobs[#updated_jobs + 1] = true, job end
end

local function compute_state(job)
  if job.ended_at then return job.fault or "succeeded" end
  if not next(job.active_counts) then return "finishing" end
  if job.cancelled then return "cancelling" end
  return find_first_key(job.active_counts, "running", "queued", "waiting", "held")
end

-- job.state is set once per script, so that no event shows an intermediate state.
function jobs.flush()
  for _, job in ipairs(updated_jobs) do
    local state = compute_state(job)
    if state ~= job.state then
      job.state = state
      events.add("jobs", { job.id, state })
      if job.has_subscription then notifications.handle_state_change(job) end
    end
  end
end

return jobs
