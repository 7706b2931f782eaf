"""Follow tasks through the store's event stream.

The store keeps task states in pages: strings with one code for each of PAGE_SIZE consecutive tasks. A step's
view is the table that translates those codes to states. The watcher keeps a copy of the selected pages,
applies each stream entry to it, and reports the states that differ from its previous report. If the stream
was trimmed, it reads the pages again.
"""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from farm.errors import UnreachableError
from farm.model.job.parent import ParentTask
from farm.model.records import Event
from farm.model.states import FINAL_STATES, TASK_STATES, VIEWS
from farm.protocol.query import WHOLE_JOB, Filters, TaskQuery
from farm.service import lookup, selection_reader
from farm.service.selection_reader import StepSelection
from farm.store import events as stream
from farm.store import jobs, tasks
from farm.store.connection import StoreConnection
from farm.store.events import EventEntry, StreamPosition
from farm.store.jobs import JobState
from farm.store.nesting import WaitReporter
from farm.store.packing import to_datetime
from farm.store.scripts import PAGE_SIZE

_STATE_LETTERS = {state: chr(ord("a") + number) for number, state in enumerate(TASK_STATES)}
_LETTERS_BY_VIEW = {
    view: {ord(code): _STATE_LETTERS[state] for code, state in table.items()} for view, table in VIEWS.items()
}
_FINAL_LETTERS = {_STATE_LETTERS[state] for state in FINAL_STATES}


@dataclass(frozen=True)
class Transition:
    """Tasks of one page that have entered a state."""

    selection: StepSelection
    ordinals: list[int]
    state: str
    at: datetime
    node: str | None


@dataclass
class _WatchedPage:
    selection: StepSelection
    first: int
    ordinals: Sequence[int]
    codes: str
    view: str
    position: StreamPosition
    reported: str = ""
    """The state letter of each task at the previous report."""


class Watcher:
    """Yields transitions of tasks and events of jobs. `states` restricts the reported task states."""

    def __init__(
        self,
        connection: StoreConnection,
        query: TaskQuery,
        parent: ParentTask | None,
        new_jobs_of: str | None = None,
        states: Collection[str] = (),
    ) -> None:
        job_parts, filters = query.job_parts, query.filters
        self._connection, self._job_parts, self._new_jobs_of = connection, dict(job_parts), new_jobs_of
        self._filters, self._states = Filters(where=filters.where), filters.states
        self._attempt_filters = filters if filters.need_attempts else None
        self._reported_letters = {
            _STATE_LETTERS[state]
            for state in states or filters.states or TASK_STATES
            if state in _STATE_LETTERS
        }
        self._pages: dict[str, dict[int, _WatchedPage]] = {}
        self._call_steps: dict[str, tuple[StepSelection, str]] = {}
        self._jobs: dict[int, tuple[str, StreamPosition]] = {}
        self._unfinished: set[object] = set()
        self._position: StreamPosition = (0, 0)
        self._newest_job_id = max(job_parts, default=0)
        self._wait_reporter = WaitReporter(connection, parent)

    @property
    def is_done(self) -> bool:
        """True if all tasks and jobs are final, and no new job can be added."""
        return not self._unfinished and self._new_jobs_of is None

    def read_snapshot(self) -> Iterator[Transition | Event]:
        """Read the current state, and yield what differs from the previous report."""
        position = stream.read_last_position(self._connection)
        now = to_datetime(position[0])
        if self._new_jobs_of is not None:
            for owner in lookup.list_owners(self._connection, self._new_jobs_of):
                self._job_parts |= {
                    job: [WHOLE_JOB]
                    for job in jobs.list_owned_jobs(self._connection, owner)
                    if job > self._newest_job_id
                }
        existing_ids = set()
        for job, selections in selection_reader.read_selected_jobs(
            self._connection, self._job_parts, self._attempt_filters or self._filters
        ):
            existing_ids.add(job.status.job)
            for each in selections:
                yield from self._read_step(each, now)
            if any(each.whole_job for each in selections) or (
                WHOLE_JOB in self._job_parts[job.status.job] and not self._filters.where
            ):
                state = "running" if job.status.state == "unknown" else job.status.state
                yield from self._update_job_state(
                    job.status.job, state, now, stream.parse_position(job.event_position)
                )
        for purged in self._job_parts.keys() - existing_ids:
            self._unfinished.discard(purged)
            for step_id in [each for each in self._pages if each.startswith(f"{purged}:")]:
                self._unfinished -= {(step_id, page.first) for page in self._pages.pop(step_id).values()}
        self._position, self._newest_job_id = position, max(self._job_parts, default=0)

    def _read_step(self, step: StepSelection, now: datetime) -> Iterator[Transition]:
        pages = self._pages.setdefault(step.step.id, {})
        if step.step.calls:
            self._call_steps[step.step.id] = step, step.step.view
        for page, ordinals in tasks.read_step_pages(self._connection, step.step.id, step.read_ordinals()):
            number = page.first // PAGE_SIZE
            reported = pages[number].reported.ljust(len(page.codes)) if number in pages else ""
            pages[number] = _WatchedPage(
                step, page.first, ordinals, page.codes, page.view, stream.parse_position(page.event), reported
            )
            yield from self._diff_page(pages[number], now, None)

    def read_changes(self, timeout: float) -> Iterator[Transition | Event]:
        """Yield the next changes, waiting up to `timeout` seconds. An outage of the store yields nothing."""
        self._wait_reporter.report_wait(self._job_parts if self._new_jobs_of is None else ())
        try:
            entries = stream.read_events(self._connection, self._position, timeout)
            if entries is None:
                yield from self.read_snapshot()
            for entry in entries or ():
                yield from self._apply_entry(entry)
                self._position = entry.position
        except UnreachableError:
            time.sleep(0.2)

    def _add_job(self, job: JobState, entry: EventEntry) -> None:
        """Add a job that `entry` created, in its state just before that entry."""
        self._job_parts[job.status.job] = [WHOLE_JOB]
        self._jobs[job.status.job] = "", (0, 0)
        for step in selection_reader.select_steps(self._connection, job, [WHOLE_JOB], self._filters):
            if step.step.calls:
                step = step.with_total(0)
                self._call_steps[step.step.id] = step, "open"
            pages = self._pages[step.step.id] = {}
            for number, spans in tasks.split_by_page(step.iter_points()):
                codes = step.step.default * min(PAGE_SIZE, step.step.status.total - number * PAGE_SIZE)
                pages[number] = _WatchedPage(
                    step, number * PAGE_SIZE, tasks.flatten_ranges(spans), codes, "open", (0, 0)
                )
            entry.views.insert(0, (step.step.id, "open"))

    def _add_calls(self, step_id: str, total: int) -> Iterator[_WatchedPage]:
        """Add the Python calls that were appended to a step, and yield their pages."""
        step, view = self._call_steps[step_id]
        known_total, pages = step.step.status.total, self._pages[step_id]
        if total <= known_total or self._attempt_filters:
            return
        step, page_start = step.with_total(total), known_total - known_total % PAGE_SIZE
        self._call_steps[step_id] = step, view
        recent = (range(max(span.start, page_start), span.stop) for span in step.iter_points())
        for number, spans in tasks.split_by_page(recent):
            first = number * PAGE_SIZE
            page = pages.setdefault(number, _WatchedPage(step, first, (), "", view, (0, 0)))
            page.selection, page.ordinals = step, [ordinal for span in spans for ordinal in span]
            page.codes = page.codes.ljust(min(PAGE_SIZE, total - first), step.step.default)
            page.reported = page.reported[: max(0, known_total - first)].ljust(len(page.codes))
            yield page

    def _apply_entry(self, entry: EventEntry) -> Iterator[Transition | Event]:
        if self._new_jobs_of is not None:
            for job in jobs.read_jobs(
                self._connection, [job for job, _ in entry.jobs if job > self._newest_job_id]
            ):
                self._newest_job_id = max(self._newest_job_id, job.status.job)
                if self._new_jobs_of in (job.status.owner, *lookup.ALL_USERS):
                    self._add_job(job, entry)
        changed: dict[tuple[str, int], _WatchedPage] = {}
        for step_id, total in entry.totals:
            if step_id in self._call_steps:
                changed |= {(step_id, page.first): page for page in self._add_calls(step_id, total)}
        for step_id, view in entry.views:
            if step_id in self._call_steps:
                self._call_steps[step_id] = self._call_steps[step_id][0], view
            for page in self._pages.get(step_id, {}).values():
                if page.position < entry.position:
                    page.view, changed[step_id, page.first] = view, page
        for step_id, first, codes in entry.codes:
            page = self._pages.get(step_id, {}).get(first // PAGE_SIZE)  # type: ignore[assignment]
            if page and page.position < entry.position:
                offset = first - page.first
                page.codes, changed[step_id, page.first] = (
                    page.codes[:offset] + codes + page.codes[offset + len(codes) :],
                    page,
                )
        transitions = [
            transition
            for page in changed.values()
            for transition in self._diff_page(page, entry.at, entry.node)
        ]
        # Within one entry, tasks that ended cause the other transitions, so they are reported first.
        yield from sorted(
            transitions,
            key=lambda transition: (transition.state not in FINAL_STATES, transition.state == "skipped"),
        )
        for job_id, state in entry.jobs:
            if job_id in self._jobs and self._jobs[job_id][1] < entry.position:
                yield from self._update_job_state(job_id, state, entry.at, entry.position)

    def _diff_page(self, page: _WatchedPage, at: datetime, node: str | None) -> list[Transition]:
        before, current = page.reported, page.codes.translate(_LETTERS_BY_VIEW[page.view])
        page.reported = current
        is_whole_page = len(page.ordinals) == len(current)
        letters = (
            set(current) if is_whole_page else {current[ordinal - page.first] for ordinal in page.ordinals}
        )
        (self._unfinished.discard if letters <= _FINAL_LETTERS else self._unfinished.add)(
            (page.selection.step.id, page.first)
        )
        if current == before or letters.isdisjoint(self._reported_letters):
            return []
        entered: dict[str, list[int]] = {}
        for ordinal in page.ordinals:
            letter = current[ordinal - page.first]
            if letter in self._reported_letters and not (before and before[ordinal - page.first] == letter):
                entered.setdefault(TASK_STATES[ord(letter) - ord("a")], []).append(ordinal)
        node_states = ("running", "succeeded", "failed")
        return [
            Transition(page.selection, ordinals, state, at, node if state in node_states else None)
            for state, ordinals in entered.items()
        ]

    def _update_job_state(
        self, job: int, state: str, at: datetime, position: StreamPosition
    ) -> Iterator[Event]:
        before = self._jobs.get(job, ("",))[0]
        self._jobs[job] = state, position
        (self._unfinished.discard if state in FINAL_STATES else self._unfinished.add)(job)
        if state != before and (not self._states or state in self._states):
            yield Event(at, job, state, selector=str(job))


def expand_transitions(changes: Iterator[Transition | Event]) -> Iterator[Event]:
    """Yield an event for each task of each transition, and pass job events through."""
    for change in changes:
        if isinstance(change, Event):
            yield change
            continue
        step, get_point = change.selection, change.selection.detail.sweep.get_point
        event_fields = change.at, step.job.status.job, change.state, step.step.status.name
        for ordinal in change.ordinals:
            index, params = get_point(ordinal)
            yield Event(*event_fields, ordinal, index, params, change.node, step.format_task_selector(index))
