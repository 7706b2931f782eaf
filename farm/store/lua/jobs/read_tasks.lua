#!lua flags=no-writes
-- Reads a consistent snapshot of the requested pages of tasks, or of as many as fit in a short script.
-- Request: pages ([{step id, page number}]), records ("all", "own" to omit reused attempts, or absent).
-- Reply: steps (id -> {job, name, total, default_code, view}; purged steps are absent), claims (those on the
--   pages), silent (the set of their nodes that are silent), event_position.
--   A second element has each page's codes, and a third has each page's packed attempt records.
local db = require("core.db")
local events = require("core.events")
local liveness = require("nodes.liveness")

local call, request = redis.call, db.request
local MAX_BYTES, MAX_RUNNING_TASKS = 4000000, 1000
-- A list element holds either reused attempts or others, never both. The header of a reused attempt has nine
-- fields, or ten with `gpus`, of which the eighth is the job that ran it. The first byte gives the count.
local function is_reused(packed)
  local marker = packed:byte()
  if marker ~= 0x9a then return marker == 0x99 end
  local _, header = cmsgpack.unpack_one(packed)
  return header[8]
end

local function read_records(step_id, page_number)
  local elements, size = {}, 0
  for _, packed in ipairs(call("LRANGE", "farm:attempts:" .. step_id .. ":" .. page_number, 0, -1)) do
    if request.records == "all" or not is_reused(packed) then elements[#elements + 1] = packed end
    size = size + #packed
  end
  return table.concat(elements), size
end

-- running_pages[job id] is a set of the pages with running tasks, both as "step id:number" and as numbers.
local steps, codes, records, running_pages, byte_count, running_count = {}, {}, {}, {}, 0, 0
for index, page in ipairs(request.pages) do
  local step_id, page_number, size = page[1], page[2], 0
  local step = db.get_step(step_id)
  steps[step_id] = steps[step_id] or step and {
    job = step.job, name = step.name, total = step.total, default_code = step.default_code, view = step.view,
  }
  codes[index], records[index] = call("HGET", "farm:pages:" .. step_id, page_number) or "", ""
  if step and codes[index]:find("[rRx]") then
    running_count = running_count + select(2, codes[index]:gsub("[rRx]", ""))
    local pages = running_pages[step.job] or {}
    running_pages[step.job], pages[step_id .. ":" .. page_number], pages[page_number] = pages, true, true
  end
  if request.records and codes[index] ~= "" then records[index], size = read_records(step_id, page_number) end
  byte_count = byte_count + size
  if byte_count > MAX_BYTES or running_count >= MAX_RUNNING_TASKS then break end
end

-- A job may hold many thousands of claims, and unpacking them all would take too long. This filter decodes
-- only the value after each occurrence of the field name, so it has false positives but no false negatives.
local FIELD_NAME = cmsgpack.pack("first_ordinal")
local function may_overlap(pages, packed, from)
  local _, offset = packed:find(FIELD_NAME, from, true)
  if not offset or offset == #packed then return false end
  local _, _, ordinal = pcall(cmsgpack.unpack_one, packed, offset)
  return type(ordinal) == "number" and pages[math.floor(ordinal / PAGE_SIZE)]
    or may_overlap(pages, packed, offset)
end

local claims, silent = {}, {}
for job_id, pages in pairs(running_pages) do
  local candidates = {}
  for _, holder in ipairs(call("SMEMBERS", "farm:running:" .. job_id)) do
    local node_name, runner = holder:match("^(%S+) (%S+)$")
    local packed = call("HGET", "farm:claims:" .. node_name, runner)
    if packed and may_overlap(pages, packed) then candidates[#candidates + 1] = holder end
  end
  for _, claim in ipairs(db.load_claims(candidates, job_id)) do
    if claim.kind == "task" and pages[claim.step .. ":" .. math.floor(claim.first_ordinal / PAGE_SIZE)] then
      claims[#claims + 1], silent[claim.node] = claim, liveness.is_silent(db.get_node(claim.node)) or nil
    end
  end
end
local reply = {
  steps = steps, claims = claims, silent = silent, event_position = events.get_last_id("farm:events"),
}
return { cmsgpack.pack(reply), codes, records }
