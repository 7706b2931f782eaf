-- The current request, the clocks, and a write-back cache of records.
-- A record is a msgpack map in a hash field. It is read once per script, modified in place and written by
-- db.flush, so a script that returns an error before it flushes has written no record.
local db = {}

local call = redis.call
local cache, records_by_id, locations, dirty, set_changes

local function get_cached_fields(key)
  local fields = cache[key]
  if not fields then fields = {}; cache[key] = fields end
  return fields
end

function db.create(key, field, record)
  get_cached_fields(key)[field], locations[record], dirty[record] = record, { key, field }, true
  return record
end

function db.get(key, field)
  local fields = cache[key] or get_cached_fields(key)
  local record = fields[field]
  if record == nil then
    local packed = call("HGET", key, field)
    record = packed and cmsgpack.unpack(packed)
    fields[field] = record
    if record then locations[record] = { key, field } end
  end
  return record or nil
end

function db.mark_dirty(record)
  dirty[record] = true
end

function db.delete(record)
  local location = locations[record]
  cache[location[1]][location[2]], dirty[record] = false, nil
  call("HDEL", location[1], location[2])
end

-- Adds (`delta` +1) or removes (-1) a set member at the flush. Opposite changes in one script cancel out.
function db.update_set(key, member, delta)
  local id = key .. "\0" .. member
  set_changes[id] = set_changes[id] or { key, member, 0 }
  set_changes[id][3] = set_changes[id][3] + delta
end

function db.flush()
  for record in pairs(dirty) do
    local location = locations[record]
    call("HSET", location[1], location[2], cmsgpack.pack(record))
  end
  for _, change in pairs(set_changes) do
    if change[3] ~= 0 then call(change[3] > 0 and "SADD" or "SREM", change[1], change[2]) end
  end
end

-- Adds `delta` to counts[name]. A count of zero is stored as an absent entry.
function db.increment(counts, name, delta)
  local sum = (counts[name] or 0) + delta
  counts[name] = sum ~= 0 and sum or nil
end

-- Jobs and steps are also cached by id, because a script looks them up often and building a key is slow.
function db.get_job(id)
  records_by_id[id] = records_by_id[id] or db.get("farm:job:" .. id, "job")
  return records_by_id[id]
end

-- A step id has the form "job:number".
function db.get_step(id)
  records_by_id[id] = records_by_id[id] or db.get("farm:job:" .. id:match("^%d+"), id)
  return records_by_id[id]
end

function db.get_node(name) return db.get("farm:nodes", name) end
function db.get_owner(name) return db.get("farm:owners", name) end
function db.get_claim(node_name, runner) return db.get("farm:claims:" .. node_name, runner) end

function db.list_nodes()
  local nodes = {}
  for _, name in ipairs(call("HKEYS", "farm:nodes")) do
    local node = db.get_node(name)
    if node.state ~= "removed" then nodes[#nodes + 1] = node end
  end
  return nodes
end

-- Returns the job's unexpired claims among `holders`, which are "node runner" strings.
-- If the set `node_names` is given, only claims on those nodes are read.
function db.load_claims(holders, job_id, node_names)
  local claims = {}
  for _, holder in ipairs(holders) do
    local node_name, runner = holder:match("^(%S+) (%S+)$")
    local claim = (not node_names or node_names[node_name]) and db.get_claim(node_name, runner)
    if claim and claim.job == job_id and not claim.expired then claims[#claims + 1] = claim end
  end
  return claims
end

function db.list_job_claims(job_id, node_names)
  return db.load_claims(call("SMEMBERS", "farm:running:" .. job_id), job_id, node_names)
end

-- Includes expired claims.
function db.list_node_claims(node)
  local claims = {}
  for _, runner in ipairs(call("HKEYS", "farm:claims:" .. node.name)) do
    claims[#claims + 1] = db.get_claim(node.name, runner)
  end
  return claims
end

function db.pack_error(code, detail)
  return cmsgpack.pack({ error = code, detail = detail })
end

-- db.monotonic, in milliseconds, times leases and timeouts. When db.now is stepped back, farm.clock_offset
-- grows so that db.monotonic continues from the last heartbeat. The offset is written at once, because a
-- script that returns an error does not flush. A read-only script cannot write it, and uses the old one.
local function read_monotonic_clock(farm)
  local offset = farm.clock_offset
  if db.now + (offset or 0) < farm.last_heartbeat_at then
    farm.clock_offset = farm.last_heartbeat_at - db.now
    if type(redis.pcall("HSET", "farm:meta", "state", cmsgpack.pack(farm))) == "table" then
      farm.clock_offset = offset
    end
  end
  return db.now + (farm.clock_offset or 0)
end

reset_per_call(function()
  cache, records_by_id, locations, dirty, set_changes = {}, {}, {}, {}, {}
  local clock = call("TIME")
  db.now_microseconds = clock[1] * 1000000 + clock[2]
  db.now = math.floor(db.now_microseconds / 1000)
  db.request = cmsgpack.unpack(ARGV[1])
  -- Every script except open_store gets the expected store identity in ARGV[2]. After a store is wiped, job
  -- ids start again, and this check keeps the results of old jobs from being recorded for new ones.
  if db.request.initial_settings then return end
  db.farm = db.get("farm:meta", "state")
  if not db.farm or db.farm.identity ~= ARGV[2] then
    error({ err = "WRONGSTORE the store identity differs from ARGV[2]" })
  end
  db.monotonic = read_monotonic_clock(db.farm)
end)

return db
