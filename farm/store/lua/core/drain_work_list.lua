#!lua flags=allow-oom
-- Runs items of the work list until one script's budget is spent.
-- Reply: backlog (items remain).
local transaction = require("core.transaction")

transaction.run_work(true)
return transaction.commit({})
