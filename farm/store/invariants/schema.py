"""Checks that every key is declared, and that every record has its declared fields."""

import os
from collections.abc import Iterator

from farm.store.connection import StoreConnection
from farm.store.invariants.reading import read_atomically
from farm.store.packing import unpack
from farm.store.schema.keys import KeyKind, find_key_kind
from farm.store.schema.validation import find_mismatch

# The keys in one transaction, and the records of each.
_KEY_COUNT = 200
_RECORD_COUNT = 50


def check_schema(connection: StoreConnection) -> Iterator[str]:
    """Yield each key and record that differs from `farm.store.schema`."""
    cursor = None
    while cursor != 0:
        cursor, keys = connection.execute_command("SCAN", cursor or 0, "MATCH", "farm:*", "COUNT", _KEY_COUNT)
        kinds = {}
        for key in keys:
            if not (kind := find_key_kind(os.fsdecode(key))):
                yield f"the key {os.fsdecode(key)} is not in the schema"
            elif kind.select_type:
                kinds[key] = kind
        for key, field, packed in _read_records(connection, kinds):
            select_type = kinds[key].select_type
            if select_type and (record_type := select_type(field)):
                mismatch = find_mismatch(unpack(packed), record_type)
                yield from [f"{os.fsdecode(key)}[{field}]{mismatch}"] if mismatch else ()


def _read_records(
    connection: StoreConnection, kinds: dict[bytes, KeyKind]
) -> Iterator[tuple[bytes, str, bytes]]:
    """Yield the key, the field or index, and the value of every entry of the hashes and lists in `kinds`."""
    cursors = dict.fromkeys(kinds, 0)
    while cursors:
        commands = (
            ("HSCAN", key, cursor, "COUNT", _RECORD_COUNT)
            if kinds[key].redis_type == "hash"
            else ("LRANGE", key, cursor, cursor + _RECORD_COUNT - 1)
            for key, cursor in cursors.items()
        )
        for key, reply in zip(cursors, read_atomically(connection, *commands), strict=True):
            if kinds[key].redis_type == "hash":
                cursors[key], values = reply
                yield from ((key, os.fsdecode(field), packed) for field, packed in values.items())
            else:
                yield from ((key, str(index), packed) for index, packed in enumerate(reply, cursors[key]))
                cursors[key] = cursors[key] + _RECORD_COUNT if len(reply) == _RECORD_COUNT else 0
        cursors = {key: cursor for key, cursor in cursors.items() if cursor}
