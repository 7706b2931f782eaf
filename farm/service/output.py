"""The handler of `farm.protocol.output`."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice

from farm.errors import MissingOutputError, NotFoundError, UnreachableError
from farm.model.records import Event
from farm.model.states import FINAL_STATES
from farm.model.sweep.axes import group_into_ranges
from farm.protocol.output import OutputItem, ReadOutput
from farm.service.dispatch import Access, Principal, handles
from farm.service.output_reader import FileAccess, OutputReader
from farm.service.progress import describe_canary_failure, read_progress
from farm.service.selection_reader import StepSelection, read_selected_jobs, read_selected_steps
from farm.service.watcher import Transition, Watcher
from farm.store.connection import StoreConnection

_POLL_SECONDS = 0.05
_IDLE_SECONDS = 1.0
"""If no task ends for this long, a running task's output is shown as it is written."""
_RUNNING_TASKS_PER_POLL = 4
_NODE_GRACE_SECONDS = 5.0


class _OutputFollower:
    """Orders the output of concurrent tasks so that it is never interleaved.

    Tasks are shown whole as they end. Once a running task's output has been shown, it is the active task,
    and all others wait until it ends.
    """

    def __init__(self, connection: StoreConnection, reader: OutputReader, request: ReadOutput) -> None:
        self._connection, self._reader, self._query = connection, reader, request.query
        self._watcher = Watcher(connection, request.query, request.parent, states=(*FINAL_STATES, "running"))
        self._ended: dict[str, tuple[StepSelection, list[int]]] = {}
        self._running: dict[tuple[str, int], StepSelection] = {}
        self._active: tuple[StepSelection, int] | None = None

    def _apply_changes(self, changes: Iterable[Transition | Event]) -> None:
        for change in changes:
            if not isinstance(change, Transition):
                continue
            step_id = change.selection.step.id
            for ordinal in change.ordinals:
                if change.state == "running":
                    self._running[step_id, ordinal] = change.selection
                else:
                    self._running.pop((step_id, ordinal), None)
            if change.state in FINAL_STATES:
                self._ended.setdefault(step_id, (change.selection, []))[1].extend(change.ordinals)

    def _read_running_task(self, selection: StepSelection, ordinal: int) -> Iterator[OutputItem]:
        """Yield a running task's new output, and make it the active task if there is any."""
        for task in selection.with_ordinals([range(ordinal, ordinal + 1)]).read_tasks():
            try:
                for item in self._reader.read_new_output(selection, task, FileAccess.NODE):
                    self._active = selection, ordinal
                    yield item
            except MissingOutputError:
                # Its node does not respond. Other tasks proceed, and this one is read again when it ends.
                self._active = None
            if task.state not in ("running", "unknown"):
                self._active = None
                self._running.pop((selection.step.id, ordinal), None)

    def _read_available(self, include_running: bool) -> Iterator[OutputItem]:
        if self._active:
            yield from self._read_running_task(*self._active)
        while self._ended and not self._active:
            selection, ordinals = next(iter(self._ended.values()))
            # Ordinals are removed one at a time, so that an outage of the store repeats no output.
            ordinals.sort(reverse=True)
            for task in selection.with_ordinals(group_into_ranges(sorted(set(ordinals)))).read_tasks():
                yield from self._reader.finish_task(selection, task)
                while ordinals and ordinals[-1] == task.ordinal:
                    ordinals.pop()
            del self._ended[selection.step.id]
        for key in list(islice(self._running, _RUNNING_TASKS_PER_POLL)) if include_running else ():
            if not self._active:
                # Reinsertion makes the polls round-robin.
                selection = self._running[key] = self._running.pop(key)
                yield from self._read_running_task(selection, key[1])

    def _have_jobs_stopped(self) -> bool:
        selected = read_selected_jobs(self._connection, self._query.job_parts, self._query.filters)
        return all(job.status.final or describe_canary_failure(job, steps) for job, steps in selected)

    def follow_output(self) -> Iterator[OutputItem | None]:
        """Yield output until every task is final or a canary fails."""
        self._apply_changes(self._watcher.read_snapshot())
        is_single_task = read_progress(self._connection, self._query).total == 1
        idle_since = checked_at = time.monotonic()
        # Only the watcher's view counts, because tasks that ended after its snapshot are still unread.
        is_done = self._watcher.is_done
        while True:
            now = time.monotonic()
            idle_since = now if self._ended else idle_since
            # During an outage of the store, the watcher waits for it.
            with suppress(UnreachableError):
                yield from self._read_available(is_single_task or now - idle_since > _IDLE_SECONDS)
                if is_done and not (self._active and self._ended):
                    return
                if now - checked_at > _IDLE_SECONDS:
                    checked_at = now
                    is_done = self._have_jobs_stopped()
            yield None
            self._apply_changes(self._watcher.read_changes(_POLL_SECONDS))
            while not self._watcher.is_done and (remaining := now + _POLL_SECONDS - time.monotonic()) > 0:
                self._apply_changes(self._watcher.read_changes(remaining))
            if is_done:
                self._apply_changes(self._watcher.read_snapshot())
                self._active = None
            is_done = is_done or self._watcher.is_done


@handles(ReadOutput, Access.OWNER)
def read_output(
    connection: StoreConnection, principal: Principal, request: ReadOutput
) -> Iterator[OutputItem | None]:
    with closing(OutputReader(connection, principal, request.streams, request.attempt)) as reader:
        if request.follow:
            reader.files.grace = _NODE_GRACE_SECONDS
            yield from _OutputFollower(connection, reader, request).follow_output()
            return
        has_attempt = request.attempt is None
        for selection in read_selected_steps(connection, request.query):
            for task in selection.read_tasks():
                has_attempt = has_attempt or any(each.number == request.attempt for each in task.attempts)
                yield from reader.finish_task(selection, task)
    if not has_attempt:
        raise NotFoundError(f"there is no attempt {request.attempt}: `farm show` lists a task's attempts")
