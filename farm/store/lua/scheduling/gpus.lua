-- Assigns GPUs to claims. A claim holds whole devices, or a gpu_share of one device.
-- node.busy_gpus has the devices that are held whole, and node.gpu_shares the allocated units of the shared
-- ones. node.used.gpus counts the devices of both kinds.
local db = require("core.db")

local gpus = {}

-- The units in one device. Shares are integers, so their sums are exact.
local UNITS = 10000

local function get_shared_units(node, id)
  return node.gpu_shares and node.gpu_shares[id] or 0
end

-- Returns whether the device has `share` free units or, if `share` is nil, is entirely free.
function gpus.is_free(node, id, share)
  return not node.busy_gpus[id] and get_shared_units(node, id) + (share or UNITS) <= UNITS
end

function gpus.get_units(resources, share)
  return share or (resources.gpus or 0) * UNITS
end

function gpus.count_fitting_shares(node, share)
  local count = 0
  for _, id in ipairs(node.gpus) do
    local free_units = node.busy_gpus[id] and 0 or UNITS - get_shared_units(node, id)
    count = count + math.floor(free_units / share)
  end
  return count
end

-- Sets claim.gpus. A share goes to the fullest device that has room, which keeps the others free.
function gpus.assign(claim, node, share)
  claim.gpus = {}
  for _, id in ipairs(node.gpus) do
    if gpus.is_free(node, id, share) then
      if #claim.gpus < claim.resources.gpus then
        table.insert(claim.gpus, id)
      elseif share and get_shared_units(node, id) > get_shared_units(node, claim.gpus[1]) then
        claim.gpus[1] = id
      end
    end
  end
  if share then claim.gpu_share, claim.resources.gpus = share, nil end
end

-- Adds (`sign` +1) or subtracts (-1) the claim's devices in the node's totals.
function gpus.update_node(claim, node, sign)
  if not claim.gpu_share then
    for _, id in ipairs(claim.gpus) do node.busy_gpus[id] = sign > 0 or nil end
    return
  end
  local shares, id = node.gpu_shares or {}, claim.gpus[1]
  local was_shared = shares[id]
  db.increment(shares, id, sign * claim.gpu_share)
  if not (was_shared and shares[id]) then db.increment(node.used, "gpus", sign) end
  node.gpu_shares = next(shares) and shares or nil
end

return gpus
