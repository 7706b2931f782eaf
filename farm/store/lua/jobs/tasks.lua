-- Task states. Each task is a one-letter code (farm/model/states.py) in a page of PAGE_SIZE tasks. A page is
-- stored once one of its tasks changes; until then, its tasks have step.default_code.
-- Every queued task is on page step.cursor or later, or on a page that "farm:queued_pages:STEP" lists, or
-- is escalated (jobs/escalated_tasks.lua).
local db = require("core.db")
local events = require("core.events")
local escalated_tasks = require("jobs.escalated_tasks")

local tasks = {}

local floor, sub = math.floor, string.sub
local pages_by_step, changed_ranges, requeued_ranges
reset_per_call(function() pages_by_step, changed_ranges, requeued_ranges = {}, {}, {} end)

-- Lua strings are immutable, so changes collect in page.edits until the whole text is needed.
local function get_page(step, page_number)
  local pages = pages_by_step[step]
  if not pages then pages = {}; pages_by_step[step] = pages end
  local page = pages[page_number]
  if not page then
    local text = redis.call("HGET", "farm:pages:" .. step.id, page_number) or ""
    local size = math.min(PAGE_SIZE, step.total - page_number * PAGE_SIZE)
    page = { text = text .. string.rep(step.default_code, size - #text), edits = {} }
    pages[page_number] = page
  end
  return page
end

local function apply_edits(page)
  if page.stale then
    local text, edits, codes = page.text, page.edits, {}
    for index = page.first_edit, page.last_edit do
      codes[#codes + 1] = edits[index] or sub(text, index, index)
    end
    page.text = sub(text, 1, page.first_edit - 1) .. table.concat(codes) .. sub(text, page.last_edit + 1)
    page.stale = false
  end
  return page.text
end

function tasks.get_code(step, ordinal)
  local page, index = get_page(step, floor(ordinal / PAGE_SIZE)), ordinal % PAGE_SIZE + 1
  return page.edits[index] or sub(page.text, index, index)
end

function tasks.get_page_codes(step, page_number)
  return apply_edits(get_page(step, page_number))
end

function tasks.get_state(step, ordinal)
  return VIEWS[step.view][tasks.get_code(step, ordinal)]
end

-- Nearby ordinals share a range, since evaluating an unchanged task is harmless and cheaper than a new item.
local function add_to_ranges(ranges_by_step, step, ordinal)
  local ranges = ranges_by_step[step]
  if not ranges then ranges = {}; ranges_by_step[step] = ranges end
  local last = ranges[#ranges]
  if last and ordinal >= last[1] and ordinal < last[2] + 16 then
    last[2] = math.max(last[2], ordinal + 1)
  else
    ranges[#ranges + 1] = { ordinal, ordinal + 1 }
  end
end

-- Returns and clears two lists of {from, to}, either of which may be nil: the tasks whose dependents must be
-- notified, and the requeued tasks whose own dependencies must be evaluated again.
function tasks.pop_changed_ranges(step)
  local changed, requeued = changed_ranges[step], requeued_ranges[step]
  changed_ranges[step], requeued_ranges[step] = nil, nil
  return changed, requeued
end

-- The only function that changes a task's code. Returns the new code, or nil if `transition`, a key of
-- TRANSITIONS, does not apply to the current one.
function tasks.apply_transition(step, ordinal, transition)
  local page_number, index = floor(ordinal / PAGE_SIZE), ordinal % PAGE_SIZE + 1
  local page = get_page(step, page_number)
  local old_code = page.edits[index] or sub(page.text, index, index)
  local new_code = TRANSITIONS[transition][old_code]
  if not new_code then return nil end

  page.edits[index], page.stale = new_code, true
  if not page.first_edit or index < page.first_edit then page.first_edit = index end
  if not page.last_edit or index > page.last_edit then page.last_edit = index end
  local counts = step.counts
  counts[old_code] = counts[old_code] > 1 and counts[old_code] - 1 or nil
  counts[new_code] = (counts[new_code] or 0) + 1
  if new_code == "q" and page_number < step.cursor and not page.indexed then
    redis.call("ZADD", "farm:queued_pages:" .. step.id, page_number, page_number)
    page.indexed, step.has_queued_pages = true, true
  end
  if step.has_task_dependents and (step.has_start_dependents or new_code ~= "r" and new_code ~= "b") then
    add_to_ranges(changed_ranges, step, ordinal)
  end
  if step.escalated_count and (old_code == "q" or new_code == "q") then
    escalated_tasks.set_queued(step, ordinal, new_code == "q")
  end
  if step.task_dependencies and (transition == "retry" or transition == "requeue") then
    add_to_ranges(requeued_ranges, step, ordinal)
  end
  return new_code
end

-- Returns up to `max_count` of the page's lowest queued ordinals, without escalated tasks.
local function list_queued(step, page_number, max_count)
  local codes, ordinals = tasks.get_page_codes(step, page_number), {}
  local index = codes:find("q", 1, true)
  while index and #ordinals < max_count do
    local ordinal = page_number * PAGE_SIZE + index - 1
    if not (step.escalated_count and escalated_tasks.get_limits(step, ordinal)) then
      ordinals[#ordinals + 1] = ordinal
    end
    index = codes:find("q", index + 1, true)
  end
  return ordinals
end

-- If the page has no queued task, moves the cursor past it or removes it from the index. Bulk changes call
-- this for each page, so that no later claim has to scan thousands of empty pages.
function tasks.skip_empty_page(step, page_number)
  local at_cursor = page_number == step.cursor
  if not (at_cursor or page_number < step.cursor and step.has_queued_pages) then return end
  if list_queued(step, page_number, 1)[1] then return end
  if at_cursor then
    step.cursor = page_number + 1
  else
    redis.call("ZREM", "farm:queued_pages:" .. step.id, page_number)
    get_page(step, page_number).indexed = false
  end
end

-- Adds the page at the cursor to the index of queued pages, and advances the cursor.
function tasks.advance_cursor(step)
  redis.call("ZADD", "farm:queued_pages:" .. step.id, step.cursor, step.cursor)
  step.cursor, step.has_queued_pages = step.cursor + 1, true
end

-- Returns up to `max_count` of the lowest queued ordinals, all on one page. The step must have a queued task.
function tasks.find_queued(step, max_count)
  local escalated_ordinal = step.escalated_count and escalated_tasks.find_next(step)
  if escalated_ordinal then return { escalated_ordinal } end
  while true do
    local page_number = step.has_queued_pages
      and tonumber(redis.call("ZRANGE", "farm:queued_pages:" .. step.id, 0, 0)[1])
    if not page_number then page_number, step.has_queued_pages = step.cursor, nil end
    assert(page_number * PAGE_SIZE < step.total, "step " .. step.id .. ": counts disagree with pages")
    local ordinals = list_queued(step, page_number, max_count)
    if ordinals[1] then return ordinals end
    tasks.skip_empty_page(step, page_number)
  end
end

function tasks.flush()
  for step, pages in pairs(pages_by_step) do
    for page_number, page in pairs(pages) do
      if page.first_edit then
        local codes, first_ordinal = apply_edits(page), page_number * PAGE_SIZE + page.first_edit - 1
        redis.call("HSET", "farm:pages:" .. step.id, page_number, codes)
        events.add("codes", { step.id, first_ordinal, sub(codes, page.first_edit, page.last_edit) })
        db.mark_dirty(step)
      end
    end
  end
end

return tasks
