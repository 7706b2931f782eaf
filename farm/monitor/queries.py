"""Reads jobs and tasks by the ids and ordinals that appear in the monitor's URLs."""

from collections.abc import Iterable, Iterator

from farm.client.client import Client
from farm.client.selection import Selection
from farm.errors import NotFoundError
from farm.model.records import JobStatus, StepStatus, Task
from farm.monitor.rows import TaskLocator
from farm.protocol.monitoring import ReadTaskRecords, TaskSet
from farm.protocol.query import JobPart, TaskQuery


def read_jobs(client: Client, job_ids: Iterable[int]) -> Iterator[JobStatus]:
    """Yield the jobs that exist among `job_ids`, oldest first."""
    return Selection(client.transport, TaskQuery.from_job_ids(job_ids)).jobs()


def read_job(client: Client, job_id: int) -> JobStatus:
    """Return a job's status, or raise NotFoundError."""
    for job in read_jobs(client, [job_id]):
        return job
    raise NotFoundError(f"there is no job {job_id}")


def get_step(job: JobStatus, name: str) -> StepStatus:
    """Return the step of `job` with this name, or raise NotFoundError."""
    for step in job.steps:
        if step.name == name:
            return step
    raise NotFoundError(f"job {job.job} has no step {name}")


def read_task(client: Client, locator: TaskLocator) -> Task:
    """Return a task with its attempts, or raise NotFoundError."""
    [records] = client.transport.send(ReadTaskRecords([TaskSet.from_ordinal(*locator)]))
    if not records.tasks:
        raise NotFoundError(
            f"there is no task {locator.ordinal + 1} in step {locator.step} of job {locator.job}"
        )
    return records.tasks[0]


def select_task(client: Client, task: Task) -> Selection:
    """Return the selection of exactly `task`, even if other tasks have the same index."""
    return Selection(client.transport, TaskQuery({task.job: [JobPart(task.step, ordinal=task.ordinal)]}))
