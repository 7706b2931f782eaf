"""The declared types of everything that is stored or crosses Lua: keys, records, requests and replies.

Records are msgpack maps, declared as TypedDicts. mypy checks Python's use of them, the invariant checker
validates the stored ones, and tests/integration/test_schema.py checks Lua's. Commands and runners do not
validate them, and import `records` and `messages` lazily, so the declarations cost them nothing.

To store something new, add a `NotRequired` field in `records.py` or a row in `keys.py`. Neither needs a new
format, provided that older nodes may ignore it.
"""
