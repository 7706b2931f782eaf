-- Ranks owners for fair share. With [fair_share], owner.average_cpus is the exponential moving average of the
-- owner's CPUs in use up to owner.averaged_at. owner.cpus is constant since then, so no timer is needed.
local db = require("core.db")

local fair_share = {}

local function compute_average(owner)
  local settings = db.farm.fair_share
  local average, since = owner.average_cpus, owner.averaged_at
  if not since or since < settings.enabled_at then average, since = 0, settings.enabled_at end
  local weight = 0.5 ^ (math.max(0, db.monotonic - since) / settings.half_life)
  return average * weight + owner.cpus * (1 - weight)
end

-- Call this before owner.cpus changes, if [fair_share] is configured.
function fair_share.update_average(owner)
  owner.average_cpus, owner.averaged_at = compute_average(owner), db.monotonic
end

-- Returns the usage by which the owner `name` is ranked. The lowest usage is served first.
function fair_share.get_usage(name)
  local owner, settings = db.get_owner(name), db.farm.fair_share
  if not settings then return owner.cpus end
  return (owner.cpus + compute_average(owner)) / (settings.shares[name] or settings.shares["*"] or 1)
end

return fair_share
