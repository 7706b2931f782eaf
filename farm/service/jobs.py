"""Handlers of `farm.protocol.jobs`."""

from collections.abc import Iterator

from farm.model.records import Attempt, JobStatus, Progress, Task
from farm.protocol.jobs import GetProgress, ListHookAttempts, ListJobs, ListTasks
from farm.service.dispatch import Access, Principal, handles
from farm.service.selection_reader import prefetch_pages, read_matching_jobs, read_selected_steps
from farm.store import tasks
from farm.store.connection import StoreConnection
lazy from farm.service.progress import read_progress


@handles(ListJobs, Access.ANYONE)
def list_jobs(connection: StoreConnection, principal: Principal, request: ListJobs) -> Iterator[JobStatus]:
    return read_matching_jobs(connection, request.query)


@handles(GetProgress, Access.ANYONE)
def get_progress(connection: StoreConnection, principal: Principal, request: GetProgress) -> Progress:
    return read_progress(connection, request.query)


@handles(ListTasks, Access.ANYONE)
def list_tasks(connection: StoreConnection, principal: Principal, request: ListTasks) -> Iterator[Task]:
    for selection in prefetch_pages(read_selected_steps(connection, request.query)):
        yield from selection.read_tasks(with_attempts=request.with_attempts)


@handles(ListHookAttempts, Access.ANYONE)
def list_hook_attempts(
    connection: StoreConnection, principal: Principal, request: ListHookAttempts
) -> list[Attempt]:
    return tasks.read_hook_attempts(connection, request.job_id)
