"""The records that the API returns for jobs, tasks, attempts and nodes.

Timestamps are timezone-aware UTC datetimes. An unknown value is None, never zero.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, TypedDict

from farm.model.states import FINAL_STATES, count_final
lazy from farm.model.command.launch import Invocation
lazy from farm.model.job.scheduling import SchedulingOptions

IGNORED_LABEL = "ignored"
"""The label that quotes the ignored options of another scheduler's submission, with their values."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """One execution of a task, or of a job's node prepare or node release hook."""

    job: int
    step: str | None
    ordinal: int | None
    kind: str
    """`task`, `prepare` or `release`."""
    number: int
    revision: int
    node: str
    state: str
    """`running`, `unknown`, `succeeded`, `failed`, `cancelled` or `requeued`."""
    cpus: int
    claimed_at: datetime
    reason: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    cpu_seconds: float | None = None
    max_rss_bytes: int | None = None
    message: str | None = None
    """The system error if the command failed to start, otherwise the last stderr line of a failure."""
    log: LogLocation | None = field(default=None, repr=False)
    reused_from: int | None = None
    """The id of the job that ran the attempt, if `--skip-done` reused it."""
    gpus: tuple[str, ...] = ()
    """The GPU devices that were allocated to the attempt."""
    code_digest: str | None = None
    """A digest of the programs, scripts and local Python modules of the command when the attempt started."""
    git_commit: str | None = None
    """The abbreviated commit that was checked out in the task's directory at that time."""

    @property
    def seconds(self) -> float | None:
        """The elapsed wall-clock time, or None if the start or the end is unknown."""
        if self.started_at is None or self.ended_at is None:
            return None
        return (self.ended_at - self.started_at).total_seconds()


@dataclass(frozen=True, slots=True)
class LogLocation:
    """The byte range of an attempt's output in a runner's log. `end` is None while the attempt may write."""

    job: int
    runner: str
    serial: int
    start: int
    end: int | None
    ordinal: int | None = None
    """The task's ordinal in `job`, if that differs from the attempt's job."""


@dataclass(frozen=True, slots=True)
class Task:
    """One point of a step's sweep. The fields from `reason` on are those of its latest attempt."""

    job: int
    step: str
    ordinal: int
    index: int
    params: dict[str, str]
    state: str
    submitted_at: datetime
    attempts: tuple[Attempt, ...] = field(default=(), repr=False)
    reason: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    node: str | None = None
    attempt: int | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    cpu_seconds: float | None = None
    max_rss_bytes: int | None = None
    message: str | None = None
    """The latest attempt's message or, for a skipped task, the cause."""
    selector: str = field(default="", repr=False)
    """A selector such as `12.3` or `12:align.3`. It also matches the step's other tasks with this index."""
    live_result: dict[str, Any] | None = None
    """What a running task has written to FARM_RESULT so far."""

    @property
    def final(self) -> bool:
        """Whether the task has ended."""
        return self.state in FINAL_STATES


@dataclass(frozen=True, slots=True)
class StepStatus:
    """A step's progress. `counts` maps each state that has tasks to their number."""

    name: str
    total: int
    counts: dict[str, int]
    revision: int
    priority: int
    cpus: int
    after: tuple[tuple[str, str], ...]
    """The dependencies as (option, selector) pairs, such as ("after_each", "12:align")."""
    cause: str | None
    """The reason why the scheduler skipped or held the remaining tasks, if it did."""
    canary: str | None
    """None, `running` or `failed`."""


@dataclass(frozen=True, slots=True)
class JobStatus:
    """A job's progress. `counts` maps each state that has tasks to their number."""

    job: int
    name: str
    owner: str
    state: str
    """A task state, or `cancelling` or `finishing`."""
    counts: dict[str, int]
    total: int
    submitted_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    steps: tuple[StepStatus, ...]
    labels: dict[str, str]
    """Metadata that a front end stores with the job."""

    @property
    def final(self) -> bool:
        """Whether the job has ended."""
        return self.state in FINAL_STATES


@dataclass(frozen=True, slots=True)
class Allocation:
    """The resources that one running attempt holds on a node."""

    job: int
    step: str | None
    ordinal: int | None
    kind: str
    cpus: int
    mem: int
    gpus: tuple[str, ...]
    since: datetime


@dataclass(frozen=True, slots=True)
class NodeStatus:
    """A node's state, capacity and allocations."""

    name: str
    state: str
    """`up`, `starting` (no Celery consumer), `drained`, `stopping`, `stopped` or `silent`."""
    reason: str | None
    host: str
    groups: tuple[str, ...]
    slots: int
    used_slots: int
    mem: int
    used_mem: int
    gpus: tuple[str, ...]
    resources: dict[str, int]
    used_resources: dict[str, int]
    running: tuple[Allocation, ...]
    reserved_for: str | None
    seen_at: datetime
    expires_at: datetime | None
    pid: int
    worker_pid: int | None
    limits: str = field(default="sampling", kw_only=True)
    """What enforces the limits of its tasks: `cgroup` or `sampling`."""
    version: str | None = None
    """The version of farm that the node runs."""
    restarting: bool = False
    used_gpus: float = 0
    maintenance_at: datetime | None = None
    maintenance_until: datetime | None = None


@dataclass(frozen=True, slots=True)
class Event:
    """A state change of a job or a task. For a job, `step`, `ordinal` and `index` are None."""

    at: datetime
    job: int
    state: str
    step: str | None = None
    ordinal: int | None = None
    index: int | None = None
    params: dict[str, str] | None = None
    node: str | None = None
    selector: str = field(default="", repr=False)
    """The task's selector, or the job's id."""


@dataclass(frozen=True, slots=True)
class Progress:
    """The task counts of a selection by state, and whether waiting for it is over."""

    counts: dict[str, int]
    total: int
    ended: bool
    """True if no task can change state without user action: all are final, or a canary failed."""
    succeeded: bool
    news: str | None = None
    """The reason why `ended` is True although some tasks are not final."""

    @property
    def done(self) -> int:
        """The number of final tasks."""
        return count_final(self.counts)


@dataclass(frozen=True, slots=True)
class Change:
    """The numbers of jobs and tasks that a cancel, hold, release, retry or alter affected."""

    jobs: int
    tasks: int


@dataclass(frozen=True, slots=True)
class Output:
    """A chunk of a task's output. `stream` is `stdout` or `stderr`."""

    task: Task
    stream: str
    data: bytes


@dataclass(frozen=True, slots=True)
class StepPreview:
    """The result of a dry run for one step. `terms` holds its scheduling options with templates applied."""

    name: str
    total: int
    first: Invocation
    last: Invocation
    terms: SchedulingOptions
    reused: int = 0
    """The number of tasks that `--skip-done` would reuse from earlier jobs."""
    run_reasons: dict[str, list[int]] = field(default_factory=dict)
    """With `--skip-done`: each reason for running, and the ordinals of the tasks that it applies to."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Usage:
    """The resource usage of one group of attempts. `unmeasured` counts those that have no timing."""

    key: str | int | tuple[str | int, ...]
    """The value of the grouping key, or a tuple if there are several keys."""
    attempts: int
    succeeded: int
    failed: int
    unmeasured: int
    seconds: float | None
    slot_seconds: float | None
    cpu_seconds: float | None
    max_rss_bytes: int | None
    gpu_seconds: float | None
    running: int
    """The unmeasured attempts that are still running. Their time so far is in the next two fields."""
    running_slot_seconds: float
    running_gpu_seconds: float
    utilization: float | None
    """The fraction of the nodes' slots that the attempts occupied during the period."""


@dataclass(frozen=True, slots=True)
class Purge:
    """The jobs that a purge deleted, and those that it kept as `live` or as `needed` by a live job."""

    jobs: list[int]
    tasks: int
    live: list[int]
    needed: list[int]


class ServerInfo(TypedDict):
    """The Redis server's version and durability settings. `appendfsync` is None if the server hides it."""

    version: str
    format: int
    identity: str | None
    appendonly: str
    appendfsync: str | None
    maxmemory_policy: str
    used_memory: int


def to_json_value(value: Any) -> Any:
    """Convert a datetime to RFC 3339 text, or a record to a dict. Use it as a JSON encoder's `default`."""
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    names = (name for name in value.__dataclass_fields__ if name not in ("log", "selector"))
    return {name: getattr(value, name) for name in names}
