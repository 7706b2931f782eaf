"""Requests for what jobs run: commands, sweeps and scheduling options."""

from dataclasses import dataclass
from typing import Any

from farm.model.command.launch import Launch
from farm.model.job.scheduling import SchedulingOptions
from farm.model.records import JobStatus, StepStatus
from farm.protocol.base import Request, StreamRequest
from farm.protocol.query import TaskQuery


@dataclass(frozen=True, slots=True)
class StepDescription:
    """The current revision of a step."""

    status: StepStatus
    launch: Launch
    sweep: dict[str, Any]
    """The argument of `Sweep.from_dict`. `GetTableChunk` returns the chunks that it refers to."""
    scheduling: SchedulingOptions
    requested: dict[str, Any]
    """The parsed scheduling options before templates were applied."""


@dataclass(frozen=True, slots=True)
class ListSteps(StreamRequest[tuple[JobStatus, list[StepDescription]]]):
    """List each selected job with its selected steps."""

    query: TaskQuery


@dataclass(frozen=True, slots=True)
class GetTableChunk(Request[bytes]):
    """Return a chunk of a step's parameter table. `digest` must belong to that step."""

    job_id: int
    step: str
    digest: str


@dataclass(frozen=True, slots=True)
class GetHookCommands(Request[dict[str, str]]):
    """Return the shell lines of a job's hooks, under the keys `prepare` and `release`."""

    job_id: int
