"""The requests of `farm monitor`.

The first group reveals only what every user may see: jobs' ids and names, states, indices and run times.
The second group reveals commands, parameters, results and output.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from farm.model.job.scheduling import SchedulingOptions
from farm.model.records import Task
from farm.model.result_values import Row
from farm.model.states import TASK_STATES
from farm.protocol.base import Request
from farm.protocol.reports import FailureGroup

MAX_TASK_STATES = 1_000_000
"""The maximum number of tasks in a `ReadTaskStates` request."""
MAX_TASK_RECORDS = 2000
"""The maximum number of tasks in any other request."""
STATE_LETTERS = dict(zip(TASK_STATES, "abcdefghi", strict=True))
"""The letter that represents each task state in `TaskStates`."""
PENDING_STATES = frozenset({"held", "waiting", "queued", "unknown", "skipped"})
"""The states for which the monitor explains why a task is not running."""


@dataclass(frozen=True, slots=True)
class TaskSet:
    """Tasks of one step, as ascending, disjoint ranges of ordinals. Ordinals past its end are ignored."""

    job: int
    step: str
    ordinals: list[range]

    @classmethod
    def from_ordinal(cls, job: int, step: str, ordinal: int) -> TaskSet:
        """Return the set of one task."""
        return cls(job, step, [range(ordinal, ordinal + 1)])


class EventPosition(NamedTuple):
    """A position in the store's event stream."""

    milliseconds: int
    sequence: int

    @property
    def timestamp(self) -> datetime:
        """The time of the event at this position, by the store's clock."""
        return datetime.fromtimestamp(self.milliseconds / 1000, UTC)


class StepKey(NamedTuple):
    """A job's id and the position of a step in its `JobStatus.steps`."""

    job: int
    position: int


class CodeChange(NamedTuple):
    """New state codes (`farm.model.states.CODES`) of consecutive tasks on one of the store's pages.

    `codes` starts at ordinal `page_start + offset`. Its first and last codes have changed, and those
    between them may not have.
    """

    step: StepKey
    node: str | None
    page_start: int
    offset: int
    codes: str


@dataclass(frozen=True, slots=True)
class StateChanges:
    """The changes up to `position`. If `has_gap` is true, events were skipped and the lists are empty."""

    position: EventPosition
    job_ids: list[int] = field(default_factory=list)
    code_changes: list[CodeChange] = field(default_factory=list)
    has_gap: bool = False


@dataclass(frozen=True, slots=True)
class RecentJobs:
    """The ids of live and of recently ended jobs. `ended` is None if the store's record is too short."""

    live: list[int]
    ended: list[int] | None


@dataclass(frozen=True, slots=True)
class QueueStatus:
    """A Celery queue."""

    name: str
    message_count: int
    consumer_count: int


@dataclass(frozen=True, slots=True)
class TaskStates:
    """One of `STATE_LETTERS` per task. The store keeps records in pages of `page_size` tasks."""

    letters: str
    page_size: int


class RunTime(NamedTuple):
    """The duration of a task's last attempt, and the task's state."""

    seconds: float
    state: str


@dataclass(frozen=True, slots=True)
class SearchJobs(Request[list[int]]):
    """List all users' job ids, newest first.

    Each word of `text` must be part of a job's name, or equal to its owner or id, ignoring case.
    """

    text: str = ""


@dataclass(frozen=True, slots=True)
class ListRecentJobs(Request[RecentJobs]):
    """List all users' live jobs, and at least those that ended after `since`."""

    since: datetime


@dataclass(frozen=True, slots=True)
class GetStoreClock(Request[float]):
    """Get the store's time in seconds since the epoch. All stored timestamps come from that clock."""


@dataclass(frozen=True, slots=True)
class GetEventPosition(Request[EventPosition]):
    """Get the position of the last event."""


@dataclass(frozen=True, slots=True)
class ReadStateChanges(Request[StateChanges]):
    """Read the events after a position without blocking. Skip them if some are trimmed or too many."""

    after: EventPosition


@dataclass(frozen=True, slots=True)
class ListQueues(Request[list[QueueStatus]]):
    """List the Celery queues of the nodes that have not stopped, by name."""


@dataclass(frozen=True, slots=True)
class ReadTaskStates(Request[TaskStates]):
    """Read the states of consecutive tasks, which is much cheaper than reading their records."""

    job: int
    step: str
    ordinals: range


@dataclass(frozen=True, slots=True)
class ReadTaskIndices(Request[list[list[int]]]):
    """Read the tasks' indices, as one list per set. The list is empty if the step does not exist."""

    task_sets: list[TaskSet]


@dataclass(frozen=True, slots=True)
class ReadRunTimes(Request[list[RunTime]]):
    """Read the run times of those tasks that have succeeded or failed."""

    tasks: TaskSet


# The responses below contain data that is private to a job's owner.


@dataclass(frozen=True, slots=True)
class TaskRecords:
    """Tasks of one step. If `has_shared_indices` is true, only the ordinal identifies a task."""

    tasks: list[Task]
    has_shared_indices: bool = False


@dataclass(frozen=True, slots=True)
class StepDescription:
    """What a step runs. `is_calls` is true for Python calls, which cannot be retried."""

    command: str
    directory: str
    sweep: str
    scheduling: SchedulingOptions
    is_calls: bool
    is_hidden: bool = False
    """True for another user's job, whose command, results and failures the caller may not read."""


@dataclass(frozen=True, slots=True)
class TaskDescription:
    """A task's command and paths with their placeholders expanded. It omits the environment."""

    argv: list[str]
    directory: str
    stdin: str | None
    stdout: str | None
    stderr: str | None
    is_call: bool


@dataclass(frozen=True, slots=True)
class TaskResults:
    """The rows of `farm results` by ordinal, and the columns that hold parameters and results."""

    rows: dict[int, Row]
    parameter_columns: list[str]
    value_columns: list[str]


@dataclass(frozen=True, slots=True)
class OutputBatch:
    """Chunks of output with their stream names, and the `offsets` for the next request."""

    chunks: list[tuple[str, bytes]]
    offsets: dict[int, int]
    has_more: bool
    """True if a size or time limit ended the batch."""
    is_complete: bool
    """True if the attempt has ended and this batch is its last."""


@dataclass(frozen=True, slots=True)
class ReadTaskRecords(Request[list[TaskRecords]]):
    """Read the tasks with their attempts, as one item per set. A step that does not exist has no tasks."""

    task_sets: list[TaskSet]


@dataclass(frozen=True, slots=True)
class DescribeStep(Request[StepDescription]):
    """Get the command and the scheduling options of a step."""

    job: int
    step: str


@dataclass(frozen=True, slots=True)
class DescribeTask(Request[TaskDescription]):
    """Get the command and the paths of a task."""

    job: int
    step: str
    ordinal: int


@dataclass(frozen=True, slots=True)
class ExplainPendingSteps(Request[list[str]]):
    """Get the lines of `farm why` for the tasks of `steps` that are in `PENDING_STATES`."""

    job: int
    steps: list[str]


@dataclass(frozen=True, slots=True)
class GroupSampledFailures(Request[list[FailureGroup]]):
    """Group the failures among `tasks`. The retry commands assume that the step has no other failures."""

    tasks: TaskSet


@dataclass(frozen=True, slots=True)
class ReadSampledResults(Request[TaskResults]):
    """Read the results of `tasks`."""

    tasks: TaskSet


@dataclass(frozen=True, slots=True)
class ReadOutputBatch(Request[OutputBatch]):
    """Read an attempt's stdout and stderr from the start, or from the `offsets` of the previous batch."""

    job: int
    step: str
    ordinal: int
    attempt: int
    offsets: dict[int, int] = field(default_factory=dict)
