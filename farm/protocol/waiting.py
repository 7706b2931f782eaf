"""Requests that follow tasks until they end.

Their streams yield None at intervals while nothing changes, so that a client can close them. They continue
across a restart of the store.
"""

from dataclasses import dataclass

from farm.model.job.parent import ParentTask
from farm.model.records import Event, Progress
from farm.protocol.base import StreamRequest
from farm.protocol.query import TaskQuery


@dataclass(frozen=True, slots=True)
class WaitForTasks(StreamRequest[Progress | None]):
    """Yield progress until an item has `ended` set. Raise WaitTimeoutError after `timeout` seconds."""

    query: TaskQuery
    timeout: float | None = None
    report_progress: bool = False
    """If false, only the final progress is reported, and the store is polled less often."""
    completion_position: str | None = None
    """`SubmittedJob.completion_position`, if the query is for that job."""
    parent: ParentTask | None = None


@dataclass(frozen=True, slots=True)
class WatchEvents(StreamRequest[Event | None]):
    """Yield the current state of each task and job and, with `follow`, each change until all are final."""

    query: TaskQuery
    follow: bool = False
    new_jobs_of: str | None = None
    """With `follow`, also report the jobs that this user (or `all`) submits later, and never end."""
    idle_seconds: float = 2.0
    """The interval at which None is yielded."""
    parent: ParentTask | None = None
