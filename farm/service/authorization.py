"""The checks around every request of a user who is not an administrator."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from farm.errors import NotFoundError, PermissionDeniedError
from farm.protocol.base import StreamRequest
from farm.protocol.query import Filters, TaskQuery
from farm.service.access import Access, Principal
from farm.service.redaction import Redactor
from farm.store.connection import StoreConnection
from farm.store.jobs import read_jobs, read_last_job_id


def require_job_access(connection: StoreConnection, principal: Principal, job_ids: Iterable[int]) -> None:
    """Raise PermissionDeniedError if one of `job_ids` is another user's job."""
    if principal.is_admin or not (job_ids := list(job_ids)):
        return
    # Otherwise another user could submit the job between this check and the handler.
    if max(job_ids) > read_last_job_id(connection):
        raise NotFoundError(f"there is no job {max(job_ids)}: `farm status` lists the jobs")
    for job in read_jobs(connection, job_ids):
        if not principal.can_access(job):
            raise PermissionDeniedError(
                f"permission denied: job {job.status.job} belongs to {job.status.owner}, and only its owner"
                " or an administrator can change it or read its commands, results and output"
            )


def authorize_filters(connection: StoreConnection, principal: Principal, query: TaskQuery) -> None:
    """Deny filters on private data of other users' jobs, since the matches would reveal that data."""
    filters = query.filters
    if filters != Filters(states=filters.states, reasons=filters.reasons, nodes=filters.nodes):
        require_job_access(connection, principal, query.job_parts)


def _get_job_ids(request: Any) -> Iterable[int]:
    job_ids: Iterable[int]
    if hasattr(request, "query"):
        job_ids = request.query.job_parts
    elif hasattr(request, "job_ids"):
        job_ids = request.job_ids
    elif hasattr(request, "end_times"):
        job_ids = request.end_times
    elif hasattr(request, "job_id"):
        job_ids = [request.job_id]
    else:
        job = request.job if hasattr(request, "job") else request.tasks.job
        job_ids = [job if isinstance(job, int) else job.job_id]
    return job_ids


def handle_restricted_request(
    connection: StoreConnection,
    principal: Principal,
    request: Any,
    access: Access,
    handler: Callable[[StoreConnection, Principal, Any], Any],
) -> Any:
    """Call `handler` if `access` lets `principal` send `request`, or raise PermissionDeniedError."""
    if parent := getattr(request, "parent", None):
        request = replace(request, parent=parent._replace(owner=principal.name))
    if access is Access.OWNER:
        require_job_access(connection, principal, _get_job_ids(request))
        return handler(connection, principal, request)
    if access is not Access.ANYONE:
        raise PermissionDeniedError(
            f"permission denied: {principal.name} is not an administrator of this farm"
            f" (request {type(request).__name__}); `farm config show` lists the `admins`"
        )
    if hasattr(request, "query"):
        authorize_filters(connection, principal, request.query)
    response, redact = handler(connection, principal, request), Redactor(connection, principal).redact
    return map(redact, response) if isinstance(request, StreamRequest) else redact(response)
