"""Requests for compact job listings, such as those of squeue and qstat.

Tasks that have not run are reported as index ranges, so the cost of a listing depends on the number of tasks
that have started, not on the size of an array.
"""

from dataclasses import dataclass
from datetime import datetime

from farm.model.job.scheduling import SchedulingOptions
from farm.model.records import Attempt, JobStatus, StepStatus
from farm.model.sweep.indices import IndexSet
from farm.protocol.base import StreamRequest
from farm.protocol.query import TaskQuery
lazy from farm.model.command.launch import Launch


@dataclass(frozen=True, slots=True)
class StepDetails:
    """The part of a step that reveals its command, environment or paths."""

    launch: Launch
    path_notes: dict[str, str]
    """The notes `stdin`, `stdout` and `stderr`: paths that are completed on the node."""


@dataclass(frozen=True, slots=True)
class StepInfo:
    """The status and scheduling options of a step's current revision."""

    job: JobStatus
    status: StepStatus
    scheduling: SchedulingOptions
    is_array: bool
    """True for an array or any other sweep."""
    array: IndexSet | None
    requested_template: str | None
    requested_groups: tuple[tuple[str, ...], ...]
    """The group clauses of the submission, without those that a template adds."""
    notes: dict[str, str]
    """The notes that the front end stored with the step, except for `details.path_notes`."""
    details: StepDetails


@dataclass(frozen=True, slots=True)
class TaskGroup:
    """One task with its attempts, or all the other tasks of a step that are in `state`."""

    state: str
    indices: tuple[range, ...]
    attempts: tuple[Attempt, ...]
    parameters: dict[str, str]
    """The parameters of the task if it has attempts, and otherwise those of the step's first task."""


@dataclass(frozen=True, slots=True)
class StepListing:
    """A step and at least one group of its tasks."""

    step: StepInfo
    groups: list[TaskGroup]


@dataclass(frozen=True, slots=True)
class ListStepInfo(StreamRequest[StepInfo]):
    """List the steps that `query` refers to, without reading their tasks."""

    query: TaskQuery


@dataclass(frozen=True, slots=True)
class ListTaskGroups(StreamRequest[StepListing]):
    """List the selected tasks that are in `states`. Within a step, groups follow the order of `states`.

    No task is omitted or listed twice because it changes state during the listing.
    """

    query: TaskQuery
    states: tuple[str, ...]
    one_per_step: bool = False
    """Return only each step's first unfinished group or, if there is none, a task with its worst outcome."""
    ended_since: datetime | None = None
    """Skip the jobs that ended before this time."""


@dataclass(frozen=True, slots=True)
class ResolveAllocations(StreamRequest[StepListing]):
    """Return a `running` group for each task that a node listing showed, without reading task states."""

    tasks: tuple[tuple[int, str, int], ...]
    """The (job id, step name, ordinal) of each task. Tasks that do not exist are skipped."""
