-- Dispatch messages are the Celery messages that make a node start a runner, which then claims tasks.
-- They are sent at the end of a script, for no more tasks than fit on the nodes, less the pending messages.
local db = require("core.db")
local placement = require("scheduling.placement")
local available_nodes = require("scheduling.available_nodes")

local dispatch = {}

local min = math.min
-- How often a message is forwarded after it reached a node that could not start its step.
local MAX_HOPS = 3
-- After this many steps in one script the nodes are nearly full, and each claim looks for more work anyway.
local MAX_STEPS_PER_SCRIPT = 64
local MAX_MESSAGES_PER_STEP = 1024
local MESSAGE_FORMAT = '{"body":"[[\\"%s\\",\\"%s\\",%d],{},{}]","content-type":"application/json",'
  .. '"content-encoding":"utf-8","headers":{"task":"farm.dispatch","id":"%s"},'
  .. '"properties":{"delivery_tag":"%s","delivery_info":{"exchange":"","routing_key":"%s"}}}'
local offers, offered_steps
reset_per_call(function() offers, offered_steps = {}, {} end)

-- A message is pending from when it is sent until its runner's first request.
function dispatch.count_pending(queue)
  return tonumber(redis.call("HGET", "farm:pending_dispatches", queue)) or 0
end

function dispatch.send_messages(queue, step_id, count, hops)
  if count <= 0 then return end
  local farm = db.farm
  for _ = 1, count do
    farm.dispatch_count = farm.dispatch_count + 1
    local id = "dispatch-" .. farm.dispatch_count
    local message = MESSAGE_FORMAT:format(queue, step_id, hops or 0, id, id, queue)
    redis.call("LPUSH", "farm:celery:" .. queue, message)
  end
  redis.call("HINCRBY", "farm:pending_dispatches", queue, count)
  db.mark_dirty(farm)
end

function dispatch.acknowledge_message(queue)
  if dispatch.count_pending(queue) > 0 then redis.call("HINCRBY", "farm:pending_dispatches", queue, -1) end
end

-- Resets the pending count to the queue's length, so that messages lost after they were popped are replaced.
function dispatch.reconcile_pending(queue)
  local length = redis.call("LLEN", "farm:celery:" .. queue)
  if length ~= dispatch.count_pending(queue) then
    redis.call("HSET", "farm:pending_dispatches", queue, length)
  end
end

-- Records that the step can start `delta` more tasks than before, or fewer if `delta` is negative.
-- With `hops`, at least one message is sent, directly to a node, and it carries that forwarding count.
function dispatch.offer_tasks(step, delta, hops)
  local offer = offers[step]
  if not offer then
    offer = { count = 0 }
    offers[step], offered_steps[#offered_steps + 1] = offer, step
  end
  offer.count, offer.hops = offer.count + delta, offer.hops or hops
end

local function dispatch_step(step, task_count, hops)
  local is_direct = hops or step.direct_dispatch
  local total_free, lowest_load = is_direct and 0 or -dispatch.count_pending(step.queue), nil
  for node, free_count in available_nodes.iterate(step) do
    local queue = "node." .. node.name
    if step.requirements.spread then
      -- Each of the least loaded nodes gets one message, and each claim then offers the next task.
      lowest_load = lowest_load or available_nodes.get_load(node)
      if available_nodes.get_load(node) > lowest_load then break end
      free_count = 1
    end
    free_count = math.max(0, free_count - dispatch.count_pending(queue))
    if is_direct then
      dispatch.send_messages(queue, step.id, min(free_count, task_count - total_free), hops)
    end
    total_free = total_free + free_count
    if total_free >= task_count then break end
  end
  if not is_direct then dispatch.send_messages(step.queue, step.id, min(total_free, task_count)) end
end

function dispatch.flush()
  local step_count = 0
  for _, step in ipairs(offered_steps) do
    local offer = offers[step]
    local count = offer.hops and math.max(offer.count, 1) or offer.count
    if count > 0 and step.indexed_class and (offer.hops or 0) <= MAX_HOPS then
      count =
        min(count, MAX_MESSAGES_PER_STEP, placement.count_startable(step), (placement.count_allowed(step)))
      if count > 0 then dispatch_step(step, count, offer.hops) end
      step_count = step_count + 1
      if step_count == MAX_STEPS_PER_SCRIPT then return end
    end
  end
end

return dispatch
