"""Removes the private data of other users' jobs from responses.

Records are rebuilt from lists of public fields, so a new field is private until it is listed here.
"""

from dataclasses import replace
from typing import Any

from farm.model.command.launch import Launch
from farm.model.records import IGNORED_LABEL, Attempt, Event, JobStatus, Task
from farm.protocol.listings import StepDetails, StepInfo, StepListing, TaskGroup
from farm.protocol.monitoring import TaskRecords
from farm.protocol.steps import StepDescription
from farm.service.access import HIDDEN, Principal
from farm.store.connection import StoreConnection
from farm.store.jobs import read_jobs

_OUTCOME_FIELDS = (
    *("job", "step", "ordinal", "state", "reason", "exit_code", "signal", "node"),
    *("started_at", "ended_at", "cpu_seconds", "max_rss_bytes"),
)
_PUBLIC_FIELDS = {
    Attempt: (*_OUTCOME_FIELDS, "kind", "number", "revision", "cpus", "claimed_at", "reused_from", "gpus"),
    Task: (*_OUTCOME_FIELDS, "index", "submitted_at", "attempt", "selector"),
    Event: ("at", "job", "state", "step", "ordinal", "index", "node", "selector"),
}
_HIDDEN_LAUNCH = Launch(HIDDEN, shell=HIDDEN)


def _copy_public_fields(record: Any, **other_fields: object) -> Any:
    fields = {name: getattr(record, name) for name in _PUBLIC_FIELDS[type(record)]}
    return type(record)(**fields, **other_fields)


def _redact_attempts(attempts: tuple[Attempt, ...]) -> tuple[Attempt, ...]:
    return tuple(map(_copy_public_fields, attempts))


class Redactor:
    """Redacts the response, or the items, of one request."""

    def __init__(self, connection: StoreConnection, principal: Principal) -> None:
        self._connection, self._principal = connection, principal
        self._is_own_job: dict[int, bool] = {}

    def _is_private(self, job_id: int) -> bool:
        if job_id not in self._is_own_job:
            jobs = read_jobs(self._connection, [job_id])
            self._is_own_job[job_id] = any(map(self._principal.can_access, jobs))
        return not self._is_own_job[job_id]

    def _is_private_job(self, job: JobStatus) -> bool:
        return job.owner != self._principal.name or self._is_private(job.job)

    def redact(self, value: Any) -> Any:
        """Return `value` without the private data of jobs that the principal cannot access."""
        match value:
            case Task() if self._is_private(value.job):
                return _copy_public_fields(value, params={}, attempts=_redact_attempts(value.attempts))
            case Attempt() | Event() if self._is_private(value.job):
                return _copy_public_fields(value)
            case JobStatus() if IGNORED_LABEL in value.labels and self._is_private_job(value):
                return replace(value, labels=value.labels | {IGNORED_LABEL: HIDDEN})
            case StepInfo() if self._is_private_job(value.job):
                return replace(value, job=self.redact(value.job), details=StepDetails(_HIDDEN_LAUNCH, {}))
            case StepListing() if self._is_private_job(value.step.job):
                groups = [
                    TaskGroup(group.state, group.indices, _redact_attempts(group.attempts), {})
                    for group in value.groups
                ]
                return StepListing(self.redact(value.step), groups)
            case (JobStatus() as job, [StepDescription(), *_] as steps) if self._is_private_job(job):
                return self.redact(job), [
                    StepDescription(step.status, _HIDDEN_LAUNCH, {}, step.scheduling, {}) for step in steps
                ]
            case (Task() as task, int() as count):
                return self.redact(task), count
            case TaskRecords():
                return replace(value, tasks=self.redact(value.tasks))
            case list():
                return list(map(self.redact, value))
        return value
