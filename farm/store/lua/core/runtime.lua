-- The prelude of the library: require, ARGV and the registration of scripts.
-- A module is loaded once and outlives the call, so it must initialize its mutable state in reset_per_call.
-- luacheck: ignore 211 221 231 241
local loaders, loaded, reset_callbacks, ARGV = {}, {}, {}, nil

local function require(name)
  if not loaded[name] then loaded[name] = loaders[name]() end
  return loaded[name]
end

-- Runs `callback` now, and before every later script call.
local function reset_per_call(callback)
  callback()
  reset_callbacks[#reset_callbacks + 1] = callback
end

local function register_script(name, flags, script)
  local function callback(_, arguments)
    ARGV = arguments
    for index = 1, #reset_callbacks do reset_callbacks[index]() end
    return script()
  end
  redis.register_function({ function_name = PREFIX .. name, flags = flags, callback = callback })
end
