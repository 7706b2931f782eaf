#!lua flags=no-writes
-- Checks that add_calls would accept some calls, before the client uploads their large values.
-- Request: step, token, first_ordinal, bytes.
-- Reply and errors: those of add_calls.
local db = require("core.db")
local submitters = require("calls.submitters")

return submitters.check_new_calls(submitters.get_request_step(), db.request.bytes) or cmsgpack.pack({})
