"""Migrations between store formats. `format_N.py` converts format N - 1 to N, and `runner.py` applies them.

A migration has three phases:

1. One script checks that no node is running tasks and fences the store. It sets the format to N - 0.5, which
   every version of farm refuses to open, and moves the farm record to another field, so that the scripts of
   clients that are already connected fail their identity check.
2. Keys and records are converted in batches. Each conversion is deterministic and idempotent, and nothing
   else writes, so an interrupted migration can start over and several can run at once.
3. One script moves the farm record into place and sets the format to N.
"""
