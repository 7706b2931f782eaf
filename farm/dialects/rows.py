"""Look up jobs and list them as other schedulers do: one row per started task, and one per pending range."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from itertools import chain

from farm import Client, Selection
from farm.dialects.notes import PATH_MARKERS, QUEUE_GROUP
from farm.dialects.patterns import compute_marker_values
from farm.display.text import escape_control_characters
from farm.errors import NotFoundError
from farm.model import limits
from farm.model.job.scheduling import SchedulingOptions
from farm.model.records import Attempt, JobStatus, NodeStatus
from farm.protocol.listings import ListStepInfo, ListTaskGroups, ResolveAllocations, StepInfo, StepListing

RUNNING = ("running", "unknown")
PENDING = ("queued", "waiting", "held")
LIVE = RUNNING + PENDING
ENDED = ("succeeded", "failed", "cancelled", "skipped")
ALL = LIVE + ENDED


@dataclass(frozen=True)
class Row:
    """Tasks of one step that share a state. A row with `attempts` is a single task."""

    step: StepInfo
    state: str
    indices: tuple[range, ...]
    attempts: tuple[Attempt, ...] = ()
    parameters: dict[str, str] = field(default_factory=dict)

    @property
    def job(self) -> JobStatus:
        return self.step.job

    @property
    def scheduling(self) -> SchedulingOptions:
        return self.step.scheduling

    @property
    def is_array(self) -> bool:
        return self.step.is_array

    @property
    def name(self) -> str:
        """The job name, followed by `:STEP` if the job has several steps."""
        suffix = f":{self.step.status.name}" if len(self.job.steps) > 1 else ""
        return escape_control_characters(self.job.name + suffix)

    @property
    def queue(self) -> str:
        return get_queue_names(self.step)[0]

    @property
    def attempt(self) -> Attempt | None:
        """The attempt that `state` describes. A pending task has none, even if it has run before."""
        return self.attempts[-1] if self.attempts and self.state not in PENDING else None

    @property
    def node(self) -> str:
        return self.attempt.node if self.attempt else ""

    @property
    def started_at(self) -> datetime | None:
        return self.attempt.started_at if self.attempt else None

    @property
    def ended_at(self) -> datetime | None:
        if self.attempt:
            return self.attempt.ended_at
        return None if self.state in LIVE else self.job.ended_at

    @property
    def elapsed_seconds(self) -> int:
        end = datetime.now(UTC) if self.state in RUNNING else self.ended_at
        return max(0, int((end - self.started_at).total_seconds())) if self.started_at and end else 0

    @property
    def in_error(self) -> bool:
        """True if the task is held because of its exit code, which is Grid Engine's error state."""
        exit_code = self.attempts[-1].exit_code if self.attempts else None
        return self.state == "held" and exit_code in self.scheduling.hold_codes

    def get_path(self, name: str) -> str:
        """Return the `cwd`, `stdin`, `stdout` or `stderr` of the row's first task, escaped for display."""
        launch, index = self.step.details.launch, self.indices[0][0]
        if expand_path := launch.compile_file_path(self.step.details.path_notes.get(name)):
            path = expand_path({**self.parameters, "job": str(self.job.job), "index": str(index)})
            attempt_number = len(self.attempts) + (self.attempt is None)
            for variable, value in compute_marker_values(self.node, index, attempt_number).items():
                path = path.replace(PATH_MARKERS[variable], value or PATH_MARKERS[variable])
            return escape_control_characters(path)
        if path := getattr(launch.compile_invocation(self.job.job)(index, self.parameters), name):
            return escape_control_characters(path)
        return self.get_path("stdout") if name == "stderr" else ""

    def expand_attempts(self) -> Iterator[Row]:
        """Yield a row for each earlier attempt, and then this row."""
        for count, attempt in enumerate(self.attempts, 1):
            if attempt is not self.attempt:
                yield replace(self, state=attempt.state, attempts=self.attempts[:count])
        yield self

    def split_by_task(self) -> Iterator[Row]:
        """Yield a row for each task in this row."""
        for index in chain.from_iterable(self.indices):
            yield replace(self, indices=(range(index, index + 1),))


def list_steps(selection: Selection) -> Iterator[StepInfo]:
    """Yield the steps of `selection`, without reading their tasks."""
    selection.report_wait()
    return selection.transport.stream(ListStepInfo(selection.query))


def list_rows(
    selection: Selection,
    states: Collection[str] = LIVE,
    *,
    one_per_step: bool = False,
    ended_since: datetime | None = None,
) -> Iterator[Row]:
    """Yield the rows of the selected tasks that are in `states`. `ListTaskGroups` describes the options."""
    # A task that polls a listing is waiting for other jobs, so its slot may be needed to run them.
    selection.report_wait()
    ordered_states = tuple(state for state in ALL if state in states)
    request = ListTaskGroups(selection.query, ordered_states, one_per_step, ended_since)
    return _make_rows(selection.transport.stream(request))


def find_running_rows(
    client: Client, job_ids: Collection[int], nodes: list[NodeStatus]
) -> dict[int, list[Row]]:
    """Return, by job id, the rows of the tasks that `nodes` shows. This is cheaper than listing the jobs."""
    tasks = tuple(
        (allocation.job, allocation.step, allocation.ordinal)
        for node in nodes
        for allocation in node.running
        if allocation.job in job_ids and allocation.step is not None and allocation.ordinal is not None
    )
    rows_by_job: dict[int, list[Row]] = {}
    for row in _make_rows(client.transport.stream(ResolveAllocations(tasks))) if tasks else ():
        rows_by_job.setdefault(row.job.job, []).append(row)
    return rows_by_job


def _make_rows(listings: Iterable[StepListing]) -> Iterator[Row]:
    for listing in listings:
        for group in listing.groups:
            yield Row(listing.step, group.state, group.indices, group.attempts, group.parameters)


def get_queue_names(step: StepInfo) -> list[str]:
    """Return the queues of `step`. If farm's own commands set its placement, they are its groups."""
    notes, groups = step.notes, step.scheduling.groups
    clause = notes.get(QUEUE_GROUP)
    if "queue" in notes and (not clause or tuple(clause.split("|")) in groups):
        return notes["queue"].split(",")
    # Jobs that were stored before steps had notes keep their queue in a label.
    if not notes and (label := step.job.labels.get("queue")):
        return [label]
    return list(groups[0]) if groups else ["all"]


def try_select(client: Client, selector: object) -> Selection | None:
    """Return the selection for `selector`, or None if it matches nothing."""
    try:
        return client.select(selector)
    except NotFoundError:
        return None


def select_existing(client: Client, selectors: Iterable[object]) -> Selection | None:
    """Return one selection for those of `selectors` that match something, or None if none does."""
    if not (requested := list(selectors)):
        return None
    try:
        return client.select(*requested)
    except NotFoundError:
        existing = [selector for selector in requested if try_select(client, selector)]
        return client.select(*existing) if existing else None


def select_by_id_or_name(
    client: Client, target: str, user: str, *, live: bool = False, suffix: str = ""
) -> Iterator[Selection]:
    """Yield a selection for each job whose id or name matches `target`. `suffix` is empty or `.TASKS`."""
    job_ids = (
        [target]
        if target.isdecimal()
        else [str(job.job) for job in find_jobs_by_name(client, target, [user], live=live)]
    )
    return filter(None, (try_select(client, job_id + suffix) for job_id in job_ids))


def find_jobs_by_name(
    client: Client, pattern: str, users: Iterable[str] = (), *, live: bool = False
) -> list[JobStatus]:
    """Return the jobs of `users`, by default the client's owner, whose names equal or match `pattern`."""
    names = (
        (lambda name: name == pattern or fnmatchcase(name, pattern))
        if set("*?[") & set(pattern)
        else [pattern[: limits.NAME_LENGTH]]
    )
    return [
        job
        for user in dict.fromkeys(users or [client.owner])
        for job in client.find_jobs(user, () if pattern == "*" else names, live=live).jobs()
        if not (live and job.final)
    ]
