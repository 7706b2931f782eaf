"""Resolves and validates the steps and tasks that the requests of `farm.protocol.monitoring` name."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from farm.errors import InputError, NotFoundError
from farm.protocol.monitoring import MAX_TASK_RECORDS, TaskSet
from farm.protocol.query import WHOLE_JOB, Filters
from farm.service.selection_reader import StepSelection, read_selected_jobs
from farm.store.connection import StoreConnection


def read_steps(connection: StoreConnection, job_ids: set[int]) -> dict[tuple[int, str], StepSelection]:
    """Return all steps of the jobs that exist, by job id and step name."""
    job_parts = {job_id: [WHOLE_JOB] for job_id in sorted(job_ids)}
    return {
        (job.status.job, step.step.status.name): step
        for job, steps in read_selected_jobs(connection, job_parts, Filters())
        for step in steps
    }


def select_task_sets(
    connection: StoreConnection, task_sets: Sequence[TaskSet], max_tasks: int = MAX_TASK_RECORDS
) -> Iterator[StepSelection | None]:
    """Yield the selection for each of `task_sets`, or None if its step does not exist."""
    steps = read_steps(connection, {tasks.job for tasks in task_sets})
    task_count = 0
    for tasks in task_sets:
        if any(span.step != 1 or span.start > span.stop for span in tasks.ordinals) or any(
            first.stop > second.start for first, second in pairwise(tasks.ordinals)
        ):
            raise InputError("ordinals must be ascending, disjoint ranges with a step of 1")
        if (step := steps.get((tasks.job, tasks.step))) is None:
            yield None
            continue
        total = step.step.status.total
        spans = [range(max(span.start, 0), min(span.stop, total)) for span in tasks.ordinals]
        task_count += sum(map(len, spans))
        if task_count > max_tasks:
            raise InputError(f"the request names more than {max_tasks:,} tasks")
        yield step.with_ordinals(filter(None, spans))


def select_task_set(
    connection: StoreConnection, tasks: TaskSet, max_tasks: int = MAX_TASK_RECORDS
) -> StepSelection:
    """Return the selection for `tasks`. Raise NotFoundError if its step does not exist."""
    [selection] = select_task_sets(connection, [tasks], max_tasks)
    if selection is None:
        raise NotFoundError(f"job {tasks.job} does not exist or has no step {tasks.step}")
    return selection


def select_task(connection: StoreConnection, job: int, step: str, ordinal: int) -> StepSelection:
    """Return the selection of one task. Raise NotFoundError if the task does not exist."""
    selection = select_task_set(connection, TaskSet.from_ordinal(job, step, ordinal))
    if not 0 <= ordinal < selection.step.status.total:
        raise NotFoundError(f"step {step} of job {job} has no task {ordinal + 1}")
    return selection
