"""The audit log, and each job's latest cancellation."""

from collections.abc import Iterator

from farm.store.connection import StoreConnection
from farm.store.packing import pack, unpack
from farm.store.schema import functions
lazy from farm.store.schema.messages import AppendAuditRequest
lazy from farm.store.schema.records import AuditRecord, CancellationRecord

_BATCH_SIZE = 1000


def append_record(connection: StoreConnection, record: AuditRecord) -> None:
    """Append `record` to the log. A cancellation is also stored under its jobs, until they are purged."""
    request: AppendAuditRequest = {
        "record": pack(record),
        "user": record["user"],
        "cancelled_jobs": record["jobs"] if record["action"] == "cancel" else [],
        "purged_jobs": record["jobs"] if record["action"] == "purge" else [],
    }
    functions.APPEND_AUDIT.call(connection, request)


def _get_timestamp(entry_id: bytes) -> int:
    return int(entry_id.partition(b"-")[0])


def read_records(connection: StoreConnection) -> Iterator[tuple[int, AuditRecord]]:
    """Yield each record with its time in milliseconds, oldest first."""
    start = b"-"
    while entries := connection.execute_command("XRANGE", "farm:audit", start, "+", "COUNT", _BATCH_SIZE):
        for entry_id, fields in entries:
            yield _get_timestamp(entry_id), unpack(fields[b"record"])
        start = b"(" + entries[-1][0]


def read_cancellation(connection: StoreConnection, job_id: int) -> CancellationRecord | None:
    """Return the latest cancellation of tasks of a job, if there was one."""
    packed = connection.execute_command("HGET", "farm:cancellations", job_id)
    cancellation: CancellationRecord | None = packed and unpack(packed)
    return cancellation
