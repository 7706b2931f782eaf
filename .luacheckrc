std = "lua51"
max_line_length = 110
-- Redis provides the first row, and core/runtime.lua and farm/store/scripts.py the second.
read_globals = {
  "redis", "cmsgpack", "struct",
  "ARGV", "reset_per_call", "PREFIX", "FORMAT", "CHANNEL_PREFIX", "PAGE_SIZE", "TRANSITIONS", "VIEWS",
}
