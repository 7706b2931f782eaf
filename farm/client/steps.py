"""What a step runs, as `Job.steps` returns it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from farm.client.transport import Transport
from farm.model.command.launch import Launch
from farm.model.job.scheduling import SchedulingOptions
from farm.model.records import JobStatus, StepStatus
from farm.model.sweep.product import Sweep
from farm.protocol.query import TaskQuery
from farm.protocol.steps import GetTableChunk, ListSteps, StepDescription


@dataclass(frozen=True, slots=True)
class StepDetail:
    """A step's command, sweep and current scheduling options. A large table is fetched on demand."""

    name: str
    launch: Launch
    sweep: Sweep
    terms: SchedulingOptions
    requested: dict[str, Any]
    """The parsed scheduling options before templates were applied."""


class SelectedStep(NamedTuple):
    """A step of a selection, with its job."""

    job: JobStatus
    status: StepStatus
    detail: StepDetail


def _build_detail(transport: Transport, job_id: int, step: StepDescription) -> StepDetail:
    name = step.status.name
    sweep = Sweep.from_dict(step.sweep, lambda digest: transport.send(GetTableChunk(job_id, name, digest)))
    return StepDetail(name, step.launch, sweep, step.scheduling, step.requested)


def read_steps(transport: Transport, query: TaskQuery) -> Iterator[SelectedStep]:
    """Yield each step that `query` selects."""
    for job, steps in transport.stream(ListSteps(query)):
        for step in steps:
            yield SelectedStep(job, step.status, _build_detail(transport, job.job, step))
