"""The invariant checker, which validates the schema and recomputes every sum and index."""

from farm.store.connection import StoreConnection
from farm.store.invariants.allocations import check_allocations
from farm.store.invariants.jobs import check_jobs
from farm.store.invariants.schema import check_schema


def check_invariants(connection: StoreConnection) -> list[str]:
    """Return a description of each inconsistency in the store. The farm may be running."""
    connection.open()
    # The other checks rely on the records' fields.
    return list(check_schema(connection)) or [*check_allocations(connection), *check_jobs(connection)]
