#!lua flags=no-writes
-- Checks that the store has space for a job, before the client uploads the job's large blobs.
-- Request: bytes.
-- Errors: store_full (detail: the message).
local db = require("core.db")
local space = require("core.space")

local shortage = space.find_shortage(db.request.bytes)
return shortage and db.pack_error("store_full", shortage) or cmsgpack.pack({})
