-- Applies one transition to a range of tasks, within the script's budget.
local work_list = require("core.work_list")
local tasks = require("jobs.tasks")

local task_ranges = {}

-- Shorter ranges are visited task by task, because a pattern search first rebuilds the page's text.
local MIN_SEARCH_LENGTH = 8

-- For each transition, a pattern that captures the position and the code of a task to which it applies.
local patterns = {}
for transition, new_codes in pairs(TRANSITIONS) do
  local old_codes = ""
  for code in pairs(new_codes) do old_codes = old_codes .. code end
  patterns[transition] = "()([" .. old_codes .. "])"
end

local function visit_task(step, ordinal, code, transition, filter, on_change)
  if (not filter or filter(code)) and tasks.apply_transition(step, ordinal, transition) and on_change then
    on_change(ordinal, code)
  end
end

-- Applies `transition` to the ordinals in [from, to), and returns the first ordinal that it did not reach.
-- The optional filter(code) selects tasks, and on_change(ordinal, old_code) is called for each that changes.
function task_ranges.apply_transition(step, from, to, transition, filter, on_change)
  -- A long range that loses its queued tasks must be behind the cursor, or one claim would scan all of it.
  while TRANSITIONS[transition].q and to - from > 200 * PAGE_SIZE and step.cursor * PAGE_SIZE < from do
    tasks.advance_cursor(step)
    if not work_list.spend_budget(1) then return from end
  end
  while from < to do
    local page_number = math.floor(from / PAGE_SIZE)
    local page_start = page_number * PAGE_SIZE
    local stop, cost = math.min(to, page_start + PAGE_SIZE), 1
    if stop - from < MIN_SEARCH_LENGTH then
      for ordinal = from, stop - 1 do
        visit_task(step, ordinal, tasks.get_code(step, ordinal), transition, filter, on_change)
      end
      cost = stop - from
    else
      local codes = tasks.get_page_codes(step, page_number):sub(from - page_start + 1, stop - page_start)
      for index, code in codes:gmatch(patterns[transition]) do
        visit_task(step, from + index - 1, code, transition, filter, on_change)
        cost = cost + 1
      end
    end
    if stop == page_start + PAGE_SIZE then tasks.skip_empty_page(step, page_number) end
    from = stop
    if not work_list.spend_budget(cost + 2) then break end
  end
  return from
end

return task_ranges
