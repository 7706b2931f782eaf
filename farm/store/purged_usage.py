"""The usage of purged jobs, which `purge_jobs.lua` sums by day, node and owner as it deletes them."""

from collections.abc import Iterator

from farm.store.connection import StoreConnection
from farm.store.packing import unpack
lazy from farm.store.schema.records import PurgedUsage


def read_purged_usage(connection: StoreConnection) -> Iterator[PurgedUsage]:
    """Yield each stored sum once."""
    cursor, seen_fields = 0, set()
    while True:
        cursor, records = connection.execute_command("HSCAN", "farm:purged_usage", cursor, "COUNT", 1000)
        # HSCAN may return a field more than once.
        yield from (unpack(packed) for field, packed in records.items() if field not in seen_fields)
        seen_fields.update(records)
        if not cursor:
            return
