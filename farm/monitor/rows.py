"""The rows of Flower's Tasks page. A row shows one task, a batch of tasks or a job."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from farm.display.text import describe_reason, escape_control_characters, format_count, format_state_counts
from farm.model.records import JobStatus, Task
from farm.model.selectors import format_step_selector

_CELERY_STATES = {
    **dict.fromkeys(("running", "unknown", "cancelling", "finishing"), "STARTED"),
    **dict.fromkeys(("cancelled", "skipped"), "REVOKED"),
    "succeeded": "SUCCESS",
    "failed": "FAILURE",
}
_MAX_TEXT_LENGTH = 200


class TaskLocator(NamedTuple):
    """Identifies a task by its ordinal, because several tasks of a step may have the same index."""

    job: int
    step: str
    ordinal: int


def format_task_url(job: int, step: str, ordinal: int) -> str:
    """Return the path of a task's page, which counts tasks from 1."""
    return f"/jobs/{job}/{step}/{ordinal + 1}"


@dataclass(frozen=True, kw_only=True)
class FlowerRow:
    """A row. The fields before `node` are attributes of a Celery task, with times in seconds."""

    uuid: str
    name: str
    state: str
    result: str
    received: float
    started: float | None = None
    runtime: float | None = None
    args: str | None = None
    kwargs: str | None = None
    retries: int | None = None
    node: str | None = None
    url: str
    locator: TaskLocator | None = None


class BatchStep(NamedTuple):
    """The step of a batch, and the indices of the batch's first and last tasks."""

    job: JobStatus
    name: str
    first_index: int
    last_index: int


def _truncate_text(text: str) -> str:
    return escape_control_characters(text if len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH] + "…")


def _get_duration(start: datetime | None, end: datetime | None) -> float | None:
    return (end - start).total_seconds() if start and end else None


def build_task_row(job_name: str, task: Task, *, has_shared_index: bool) -> FlowerRow:
    """Return the row of a started task. Its id is its selector, with `@POSITION` if that is ambiguous."""
    outcome = describe_reason(task.reason, task.exit_code, task.signal) or task.state
    return FlowerRow(
        uuid=f"{task.selector}@{task.ordinal + 1}" if has_shared_index else task.selector,
        name=escape_control_characters(job_name),
        state=_CELERY_STATES.get(task.state, "RETRY"),
        result=_truncate_text(f"{outcome}: {task.message}" if task.message else outcome),
        received=(task.started_at or task.submitted_at).timestamp(),
        started=task.started_at.timestamp() if task.started_at else None,
        runtime=_get_duration(task.started_at, task.ended_at),
        args=str(task.index),
        kwargs=_truncate_text(repr(task.params)) if task.params else "",
        retries=max(0, len(task.attempts) - 1),
        node=task.node,
        url=format_task_url(task.job, task.step, task.ordinal),
        locator=TaskLocator(task.job, task.step, task.ordinal),
    )


def build_job_row(job: JobStatus) -> FlowerRow:
    """Return the row of a whole job."""
    return FlowerRow(
        uuid=str(job.job),
        name=escape_control_characters(job.name),
        state=_CELERY_STATES.get(job.state, "RECEIVED"),
        result=format_state_counts(job.counts),
        received=job.submitted_at.timestamp(),
        started=job.started_at.timestamp() if job.started_at else None,
        runtime=_get_duration(job.started_at, job.ended_at),
        args="whole job",
        url=f"/jobs/{job.job}",
    )


def build_batch_row(
    serial: int, step: BatchStep | None, node: str | None, state: str, task_count: int, timestamp: datetime
) -> FlowerRow:
    """Return the row of tasks that ended in `state` in one poll. `step` is None for several steps."""
    prefix = f"{format_step_selector(step.job.job, step.name, len(step.job.steps))}-" if step else ""
    return FlowerRow(
        uuid=f"{prefix}batch-{serial}",
        name=escape_control_characters(step.job.name) if step else "several jobs",
        state=_CELERY_STATES[state],
        result=f"{format_count(task_count, 'task')} {state}",
        received=timestamp.timestamp(),
        args=f"{step.first_index} to {step.last_index}" if step else None,
        node=node,
        url=f"/jobs/{step.job.job}?step={step.name}&state={state}" if step else "/jobs",
    )
