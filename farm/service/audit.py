"""Writes the audit log, and handles `farm.protocol.audit`."""

from collections.abc import Iterator, Mapping

from farm.protocol.audit import AuditEntry, GetCancellation, ListAuditEntries
from farm.service.dispatch import Access, Principal, handles
from farm.store import audit
from farm.store.connection import StoreConnection
from farm.store.packing import to_datetime
lazy from farm.store.schema.records import AuditRecord

_MAX_DETAIL_LENGTH = 1000


def record_action(
    connection: StoreConnection,
    principal: Principal,
    action: str,
    detail: str = "",
    owners: Mapping[int, str] | None = None,
) -> None:
    """Log a change that has been made. `owners` has the owner of each changed job, by job id."""
    job_ids_by_owner: dict[str | None, list[int]] = {None: []} if owners is None else {}
    for job_id, job_owner in (owners or {}).items():
        job_ids_by_owner.setdefault(job_owner, []).append(job_id)
    for owner, job_ids in job_ids_by_owner.items():
        record: AuditRecord = {
            "user": principal.name,
            "actor": principal.actor,
            "action": action,
            "owner": owner,
            "jobs": job_ids,
            "detail": detail[:_MAX_DETAIL_LENGTH],
        }
        audit.append_record(connection, record)


def describe_cancellation(connection: StoreConnection, job_id: int) -> str | None:
    """Return who last cancelled tasks of the job and when, or None if no user has."""
    if (cancellation := audit.read_cancellation(connection, job_id)) is None:
        return None
    return f"{cancellation['user']} at {to_datetime(cancellation['at']).astimezone():%Y-%m-%d %H:%M:%S}"


@handles(GetCancellation, Access.ANYONE)
def get_cancellation(
    connection: StoreConnection, principal: Principal, request: GetCancellation
) -> str | None:
    return describe_cancellation(connection, request.job_id)


@handles(ListAuditEntries, Access.ANYONE)
def list_audit_entries(
    connection: StoreConnection, principal: Principal, request: ListAuditEntries
) -> Iterator[AuditEntry]:
    selected = None if request.job_ids is None else set(request.job_ids)
    for timestamp, record in audit.read_records(connection):
        is_visible = principal.is_admin or record["owner"] == principal.name
        if is_visible and (selected is None or not selected.isdisjoint(record["jobs"])):
            yield AuditEntry(to_datetime(timestamp), **record)
