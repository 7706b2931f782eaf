"""Reads that the invariant checks share."""

from collections.abc import Iterable
from typing import Any

from farm.store.connection import StoreConnection
from farm.store.packing import unpack
lazy from farm.store.schema.records import ClaimRecord


def read_atomically(connection: StoreConnection, *commands: tuple[object, ...]) -> list[Any]:
    """Run `commands` in one transaction, so that their replies are consistent on a busy farm."""

    def run_transaction() -> list[Any]:
        pipeline = connection.redis.pipeline(transaction=True)
        for command in commands:
            pipeline.execute_command(*command)
        return list(pipeline.execute())

    return connection.run_with_retries(run_transaction)


def read_node_names(connection: StoreConnection) -> list[str]:
    """Return the names of all nodes, including removed ones."""
    return [name.decode() for name in connection.execute_command("HKEYS", "farm:nodes")]


def unpack_active_claims(hashes: Iterable[dict[bytes, bytes]]) -> list[ClaimRecord]:
    """Return the claims in the nodes' `hashes` that have not expired."""
    return [claim for packed in hashes for claim in map(unpack, packed.values()) if "expired" not in claim]
