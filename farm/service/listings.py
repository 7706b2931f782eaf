"""Handlers of `farm.protocol.listings`."""

from collections.abc import Iterator

from farm.protocol.listings import (
    ListStepInfo,
    ListTaskGroups,
    ResolveAllocations,
    StepDetails,
    StepInfo,
    StepListing,
    TaskGroup,
)
from farm.protocol.query import TaskQuery
from farm.service.dispatch import Access, Principal, handles
from farm.service.listings_groups import prefetch_single_tasks, read_groups, read_summary_group
from farm.service.selection_reader import StepSelection, read_selected_jobs
from farm.store.connection import StoreConnection

_PATH_NOTES = ("stdin", "stdout", "stderr")


@handles(ListStepInfo, Access.ANYONE)
def list_step_info(
    connection: StoreConnection, principal: Principal, request: ListStepInfo
) -> Iterator[StepInfo]:
    yield from map(_describe_step, _read_steps(connection, request.query))


@handles(ListTaskGroups, Access.ANYONE)
def list_task_groups(
    connection: StoreConnection, principal: Principal, request: ListTaskGroups
) -> Iterator[StepListing]:
    steps = _read_steps(connection, request.query)
    if since := request.ended_since:
        steps = (step for step in steps if (step.job.status.ended_at or since) >= since)
    read = read_summary_group if request.one_per_step else read_groups
    for step in prefetch_single_tasks(steps):
        if groups := read(step, request.states):
            yield StepListing(_describe_step(step), groups)


@handles(ResolveAllocations, Access.ANYONE)
def resolve_allocations(
    connection: StoreConnection, principal: Principal, request: ResolveAllocations
) -> Iterator[StepListing]:
    ordinals: dict[tuple[int, str], list[int]] = {}
    for job_id, step_name, ordinal in sorted(request.tasks):
        ordinals.setdefault((job_id, step_name), []).append(ordinal)
    for step in _read_steps(connection, TaskQuery.from_job_ids(job_id for job_id, _ in ordinals)):
        groups = []
        for ordinal in ordinals.get((step.job.status.job, step.step.status.name), ()):
            if 0 <= ordinal < step.step.status.total:
                index, parameters = step.detail.sweep.get_point(ordinal)
                groups.append(TaskGroup("running", (range(index, index + 1),), (), parameters))
        if groups:
            yield StepListing(_describe_step(step), groups)


def _read_steps(connection: StoreConnection, query: TaskQuery) -> Iterator[StepSelection]:
    for _, steps in read_selected_jobs(connection, query.job_parts, query.filters):
        yield from steps


def _describe_step(step: StepSelection) -> StepInfo:
    detail = step.detail
    notes = dict(detail.requested.get("notes", {}))
    path_notes = {stream: notes.pop(stream) for stream in _PATH_NOTES if stream in notes}
    return StepInfo(
        job=step.job.status,
        status=step.step.status,
        scheduling=detail.terms,
        is_array=detail.sweep.is_sweep,
        array=detail.sweep.array,
        requested_template=detail.requested.get("template"),
        requested_groups=tuple(map(tuple, detail.requested.get("group", ()))),
        notes=notes,
        details=StepDetails(detail.launch, path_notes),
    )
