"""Turns state changes into rows of Flower's Tasks page.

Each update reads a bounded number of tasks and builds a bounded number of rows, regardless of throughput.
Tasks that exceed the limit for individual rows share batch rows. Each ended task is counted in one row.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import count, islice
from typing import NamedTuple, Protocol

from farm.client.client import Client
from farm.model.records import JobStatus, NodeStatus
from farm.model.states import CLAIMED_CODES, CODES, PENDING_CODES
from farm.model.sweep.axes import group_into_ranges
from farm.monitor.rows import BatchStep, FlowerRow, build_batch_row, build_job_row, build_task_row
from farm.protocol.monitoring import (
    CodeChange,
    ReadTaskIndices,
    ReadTaskRecords,
    StateChanges,
    StepKey,
    TaskSet,
)

_MAX_TASK_ROWS = 50
_MAX_FAILURE_ROWS_PER_BATCH = 10
_MAX_BATCH_ROWS = 40
_MAX_NEW_JOB_ROWS = 30
_MAX_CACHED_PAGES = 20_000
_MAX_FINAL_ROWS = 10_000
_UNKNOWN_CODE = "?"

type _TaskKey = tuple[StepKey, int]
"""A step and an ordinal."""
type _JobsById = dict[int, JobStatus]


class _BatchKey(NamedTuple):
    """What the tasks of a batch have in common. `step` and `node` are None where they differ."""

    step: StepKey | None
    node: str | None
    state: str


type _Batches = dict[_BatchKey, list[int]]
"""The ordinals of the tasks that ended since the last update."""


class RowTable(Protocol):
    """The destination of the rows. `FlowerAdapter` implements it."""

    def has_row(self, row_id: str) -> bool: ...

    def put_rows(self, rows: list[FlowerRow], ended_counts: Counter[tuple[str, str]]) -> None: ...


def _merge_batches(batches: _Batches) -> _Batches:
    """Merge batches across nodes, and then across steps, while there are more than `_MAX_BATCH_ROWS`."""
    for keep_steps in (True, False):
        if len(batches) > _MAX_BATCH_ROWS:
            merged: _Batches = defaultdict(list)
            for key, ordinals in batches.items():
                merged[_BatchKey(key.step if keep_steps else None, None, key.state)] += ordinals
            batches = merged
    return batches


def _build_task_set(job: JobStatus, step: StepKey, ordinals: Sequence[int]) -> TaskSet:
    return TaskSet(job.job, job.steps[step.position].name, list(group_into_ranges(ordinals)))


class RowFeed:
    """Keeps `table` up to date. Only the poller's thread uses it."""

    def __init__(self, client: Client, table: RowTable) -> None:
        self._transport, self._table = client.transport, table
        self._page_codes: dict[tuple[StepKey, int], str] = {}
        """The last known state codes by step and page, least recently changed first."""
        self._previously_running: set[_TaskKey] = set()
        self._open_rows: dict[_TaskKey, bool] = {}
        """The tasks whose rows are not final, and whether each row shows its task as running."""
        self._open_row_jobs: _JobsById = {}
        self._final_rows: dict[_TaskKey, None] = {}
        """The tasks whose rows are final, oldest first. A retry opens such a row again."""
        self._stale_rows: set[_TaskKey] = set()
        """Tasks with open rows whose job has changed since they were read."""
        self._awaiting_event: set[_TaskKey] = set()
        """Tasks whose rows became final before their end event arrived. That event must not add a row."""
        self._awaiting_read: set[_TaskKey] = set()
        """Tasks with open rows whose end event has arrived, and that have not been read since."""
        self._batch_serials = count(1)

    def clear_cache(self) -> None:
        """Discard the state that was derived from events. Call this after events have been missed."""
        self._page_codes.clear()
        self._awaiting_event.clear()

    def update(self, changes: StateChanges, jobs: Sequence[JobStatus], nodes: Sequence[NodeStatus]) -> None:
        """Update the rows. `jobs` are the jobs that have changed or are running on `nodes`."""
        batches: _Batches = defaultdict(list)
        ended_counts: Counter[tuple[str, str]] = Counter()
        ended_tasks: set[_TaskKey] = set()
        changed_jobs = {job.job: job for job in jobs}
        for change in changes.code_changes:
            if change.step.job in changed_jobs:
                self._reopen_retried_rows(change)
            for ordinal, state in self._find_ended_tasks(change):
                batches[_BatchKey(change.step, change.node, state)].append(ordinal)
        for key, ordinals in batches.items():
            ended_tasks.update((key.step, ordinal) for ordinal in ordinals if key.step)
            if key.node:
                ended_counts[key.node, key.state] += len(ordinals)

        known_jobs = self._open_row_jobs | changed_jobs
        tasks_to_read = self._extract_individual_tasks(batches, changed_jobs)
        tasks_to_read |= self._find_outdated_tasks(nodes, changed_jobs, {key.step for key in batches})

        rows = [build_job_row(job) for job in jobs if self._table.has_row(str(job.job))]
        new_jobs = (job for job in reversed(jobs) if not self._table.has_row(str(job.job)))
        rows += map(build_job_row, islice(new_jobs, _MAX_NEW_JOB_ROWS))
        rows += self._read_task_rows(tasks_to_read, known_jobs)

        ended_tasks |= self._awaiting_read
        self._awaiting_read = (ended_tasks - tasks_to_read) & self._open_rows.keys()
        self._awaiting_event = (self._awaiting_event | (tasks_to_read - self._open_rows.keys())) - ended_tasks
        rows += self._build_batch_rows(_merge_batches(batches), changed_jobs, changes.position.timestamp)
        self._table.put_rows(rows, ended_counts)

    def _reopen_retried_rows(self, change: CodeChange) -> None:
        """Open the final rows of the tasks that `change` made pending again."""
        for ordinal, code in enumerate(change.codes, change.page_start + change.offset):
            if code in PENDING_CODES and (task := (change.step, ordinal)) in self._final_rows:
                del self._final_rows[task]
                self._open_rows[task] = False

    def _find_ended_tasks(self, change: CodeChange) -> Iterator[tuple[int, str]]:
        """Yield the ordinal and state of each task that `change` moved from running to a final state.

        Only the first and last codes of a change are certain to be new, so the others are compared with
        the cached codes.
        """
        key, start, stop = (change.step, change.page_start), change.offset, change.offset + len(change.codes)
        old_codes = self._page_codes.pop(key, "").ljust(stop, _UNKNOWN_CODE)
        self._page_codes[key] = old_codes[:start] + change.codes + old_codes[stop:]
        if len(self._page_codes) > _MAX_CACHED_PAGES:
            del self._page_codes[next(iter(self._page_codes))]
        for offset, (old, new) in enumerate(zip(old_codes[start:stop], change.codes, strict=True), start):
            if new in "sfc" and old != new:
                # A cancelled task ("c") with an unknown previous code may never have started.
                is_boundary = old == _UNKNOWN_CODE and new != "c" and offset in (start, stop - 1)
                if is_boundary or old in CLAIMED_CODES:
                    yield change.page_start + offset, CODES[new]

    def _extract_individual_tasks(self, batches: _Batches, jobs: _JobsById) -> set[_TaskKey]:
        """Remove from `batches` and return the tasks that get their own rows, failures first."""
        selected: set[_TaskKey] = set()
        has_row = self._awaiting_event | self._open_rows.keys()
        for key in sorted(batches, key=lambda key: (key.state != "failed", len(batches[key]))):
            if key.step is None or key.step.job not in jobs:
                continue
            # A task that already has a row is updated there, and is never part of a batch.
            ordinals = [ordinal for ordinal in batches.pop(key) if (key.step, ordinal) not in has_row]
            limit = _MAX_TASK_ROWS - len(selected)
            if len(ordinals) > limit:
                limit = min(limit, _MAX_FAILURE_ROWS_PER_BATCH) if key.state == "failed" else 0
                batches[key] = ordinals[limit:]
            selected.update((key.step, ordinal) for ordinal in ordinals[:limit])
        return selected

    def _find_outdated_tasks(
        self, nodes: Sequence[NodeStatus], jobs: _JobsById, batched_steps: set[StepKey | None]
    ) -> set[_TaskKey]:
        """Return running tasks that no row shows as running, and tasks whose open rows may be stale."""
        step_keys: dict[tuple[int, str | None], StepKey] = {
            (job.job, step.name): StepKey(job.job, position)
            for job in jobs.values()
            for position, step in enumerate(job.steps)
        }
        running = {
            (step_keys[allocation.job, allocation.step], allocation.ordinal)
            for node in nodes
            for allocation in node.running
            if allocation.ordinal is not None and (allocation.job, allocation.step) in step_keys
        }
        # In a step whose tasks are short enough to be batched, a task gets a row only if it spans two polls.
        started = (
            task
            for task in running
            if not self._open_rows.get(task)
            and (task[0] not in batched_steps or task in self._previously_running)
        )
        stale = [
            task
            for task, is_shown_running in self._open_rows.items()
            if task not in running and (is_shown_running or task[0].job in jobs or task in self._stale_rows)
        ]
        outdated = {*islice(started, _MAX_TASK_ROWS), *stale[: 4 * _MAX_TASK_ROWS]}
        self._stale_rows = set(stale) - outdated
        self._previously_running = running
        return outdated

    def _read_task_rows(self, tasks: set[_TaskKey], jobs: _JobsById) -> list[FlowerRow]:
        """Read `tasks`, return their rows and update `_open_rows`."""
        ordinals: dict[StepKey, list[int]] = defaultdict(list)
        for step, ordinal in sorted(tasks):
            ordinals[step].append(ordinal)
        task_sets = [_build_task_set(jobs[step.job], step, ordinals[step]) for step in ordinals]
        rows = []
        for step, records in zip(ordinals, self._transport.send(ReadTaskRecords(task_sets)), strict=True):
            if not records.tasks:
                # The job has been purged.
                self._open_rows = {task: value for task, value in self._open_rows.items() if task[0] != step}
            for task in records.tasks:
                self._open_rows.pop((step, task.ordinal), None)
                if task.final:
                    self._final_rows[step, task.ordinal] = None
                    if len(self._final_rows) > _MAX_FINAL_ROWS:
                        del self._final_rows[next(iter(self._final_rows))]
                else:
                    self._open_rows[step, task.ordinal] = task.state in ("running", "unknown")
                rows.append(
                    build_task_row(jobs[step.job].name, task, has_shared_index=records.has_shared_indices)
                )
        self._open_row_jobs = {step.job: jobs[step.job] for step, _ in self._open_rows}
        return rows

    def _build_batch_rows(
        self, batches: _Batches, jobs: _JobsById, timestamp: datetime
    ) -> Iterator[FlowerRow]:
        endpoints = {
            key: _build_task_set(jobs[key.step.job], key.step, sorted({min(ordinals), max(ordinals)}))
            for key, ordinals in batches.items()
            if key.step and key.step.job in jobs
        }
        index_lists = self._transport.send(ReadTaskIndices(list(endpoints.values())))
        steps = {
            key: BatchStep(jobs[tasks.job], tasks.step, indices[0], indices[-1])
            for (key, tasks), indices in zip(endpoints.items(), index_lists, strict=True)
            if indices
        }
        for key, ordinals in batches.items():
            serial = next(self._batch_serials)
            yield build_batch_row(serial, steps.get(key), key.node, key.state, len(ordinals), timestamp)
