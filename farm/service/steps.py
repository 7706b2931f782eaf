"""Handlers of `farm.protocol.steps`."""

from collections.abc import Iterator

from farm.errors import NotFoundError
from farm.model.records import JobStatus
from farm.protocol.query import JobPart, TaskQuery
from farm.protocol.steps import GetHookCommands, GetTableChunk, ListSteps, StepDescription
from farm.service.dispatch import Access, Principal, handles
from farm.service.selection_reader import StepSelection, read_selected_jobs, read_selected_steps
from farm.store import blobs, jobs, specs
from farm.store.connection import StoreConnection


def _describe_step(selection: StepSelection) -> StepDescription:
    detail = selection.detail
    return StepDescription(
        selection.step.status, detail.launch, detail.stored["sweep"], detail.terms, detail.requested
    )


@handles(ListSteps, Access.ANYONE)
def list_steps(
    connection: StoreConnection, principal: Principal, request: ListSteps
) -> Iterator[tuple[JobStatus, list[StepDescription]]]:
    for job, selections in read_selected_jobs(connection, request.query.job_parts, request.query.filters):
        yield job.status, list(map(_describe_step, selections))


@handles(GetTableChunk, Access.OWNER)
def get_table_chunk(connection: StoreConnection, principal: Principal, request: GetTableChunk) -> bytes:
    # Blobs also hold environments and scripts, so a digest alone must not grant access to one.
    for selection in read_selected_steps(connection, TaskQuery({request.job_id: [JobPart(request.step)]})):
        if any(request.digest in axis.stored_form.get("chunks", ()) for axis in selection.detail.sweep.axes):
            return blobs.fetch_blob(connection, request.digest)
    raise NotFoundError(
        f"step {request.step} of job {request.job_id} has been purged or has no table chunk {request.digest}"
    )


@handles(GetHookCommands, Access.ANYONE)
def get_hook_commands(
    connection: StoreConnection, principal: Principal, request: GetHookCommands
) -> dict[str, str]:
    return {
        kind: specs.load_step(connection, digest).launch.text
        for job in jobs.read_jobs(connection, [request.job_id])
        if principal.can_access(job)
        for kind, digest in job.hooks.items()
    }
