"""Requests for the states of jobs and tasks."""

from dataclasses import dataclass

from farm.model.records import Attempt, JobStatus, Progress, Task
from farm.protocol.base import Request, StreamRequest
from farm.protocol.query import TaskQuery


@dataclass(frozen=True, slots=True)
class ListJobs(StreamRequest[JobStatus]):
    """List the jobs that have a selected task or are themselves in a selected state."""

    query: TaskQuery


@dataclass(frozen=True, slots=True)
class GetProgress(Request[Progress]):
    """Count the selected tasks by state."""

    query: TaskQuery


@dataclass(frozen=True, slots=True)
class ListTasks(StreamRequest[Task]):
    """List the selected tasks with their parameters, in the order of jobs, steps and ordinals."""

    query: TaskQuery
    with_attempts: bool = True


@dataclass(frozen=True, slots=True)
class ListHookAttempts(Request[list[Attempt]]):
    """List a job's attempts of node prepare and node release."""

    job_id: int
