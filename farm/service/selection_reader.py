"""Evaluates a query step by step, and reads the selected tasks."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, takewhile

from farm.model.failure_causes import classify_failure
from farm.model.records import Attempt, JobStatus, Task
from farm.model.result_values import Row, parse_result
from farm.model.states import VIEWS
from farm.model.sweep.axes import group_into_ranges, merge_adjacent_ranges
from farm.protocol.query import WHOLE_JOB, Filters, JobPart, JobParts, TaskQuery
from farm.service.filters import intersect_where_values, matches_task
from farm.store import attempts, jobs, tasks
from farm.store.attempts import AttemptEntry
from farm.store.connection import StoreConnection
from farm.store.jobs import JobState, StepState
from farm.store.packing import to_datetime
from farm.store.scripts import PAGE_SIZE
from farm.store.tasks import Page, Records
lazy from farm.model.sweep.product import Sweep
lazy from farm.store import specs
lazy from farm.store.specs import StepDetail

# The number of jobs or steps that are read in one call to the store.
_BATCH_SIZE = 200


class _SpecLoader:
    """Loads step specifications. Each read also fetches the following ones, which are usually needed next."""

    def __init__(self, connection: StoreConnection, states: Iterable[JobState]) -> None:
        self._connection = connection
        self._digests = list(dict.fromkeys(step.spec for job in states for step in job.steps))
        self._packed: dict[str, bytes | None] = {}
        # Only the latest is kept unpacked, because each one can cache chunks of a large table.
        self._last: tuple[str, StepDetail] | None = None

    def load_detail(self, digest: str) -> StepDetail:
        last = self._last
        if last is None or last[0] != digest:
            if digest not in self._packed:
                index = self._digests.index(digest)
                self._packed |= specs.fetch_many(self._connection, self._digests[index : index + _BATCH_SIZE])
            packed = self._packed[digest]
            detail = (
                specs.unpack_step(self._connection, packed)
                if packed
                else specs.load_step(self._connection, digest)
            )
            last = self._last = digest, detail
        return last[1]


def _merge_ranges(spans: Iterable[Iterator[range]]) -> Iterator[range]:
    def remove_overlaps() -> Iterator[range]:
        covered = 0
        for span in heapq.merge(*spans, key=lambda span: span.start):
            if span.stop > covered:
                yield range(max(span.start, covered), span.stop)
                covered = span.stop

    return merge_adjacent_ranges(remove_overlaps())


@dataclass(frozen=True)
class StepSelection:
    """The selected tasks of one step."""

    connection: StoreConnection
    job: JobState
    step: StepState
    job_parts: Sequence[JobPart]
    filters: Filters
    whole_job: bool
    spec_loader: _SpecLoader
    explicit_ordinals: Sequence[range] | None = None
    """Explicit ordinals that replace `job_parts` and `filters`."""
    page: Page | None = None
    """The step's only page, if `prefetch_pages` has read it."""

    @cached_property
    def detail(self) -> StepDetail:
        """The step's current specification."""
        return self.spec_loader.load_detail(self.step.spec)

    @property
    def has_all_points(self) -> bool:
        """True if no filter other than `states` restricts the step."""
        is_restricted = self.filters.where or self.filters.need_attempts or self.explicit_ordinals is not None
        return not is_restricted and any(part.is_whole_step for part in self.job_parts)

    def iter_points(self) -> Iterator[range]:
        """Yield the ordinals that the indices and parameters select, regardless of state."""
        if self.explicit_ordinals is not None:
            return iter(self.explicit_ordinals)
        if not self.filters.where and any(part.is_whole_step for part in self.job_parts):
            return iter([range(self.step.status.total)])
        sweep = self.detail.sweep
        where = intersect_where_values(self.filters, sweep)
        spans = _merge_ranges([_select_part(sweep, part, where) for part in self.job_parts])
        total = self.step.status.total  # A step of calls has only the start of its sweep.
        return (span[: total - span.start] for span in takewhile(lambda span: span.start < total, spans))

    def with_ordinals(self, ordinals: Iterable[range]) -> StepSelection:
        """Return a selection of exactly `ordinals` in the same step."""
        return replace(self, explicit_ordinals=list(ordinals), filters=Filters(), whole_job=False, page=None)

    def with_total(self, total: int) -> StepSelection:
        """Return the same selection for a step of Python calls that has `total` tasks."""
        return replace(self, step=replace(self.step, status=replace(self.step.status, total=total)))

    def is_provably_empty(self) -> bool:
        """Return True if the step's counts alone prove that no task passes the filters."""
        counts, filters = self.step.status.counts, self.filters
        no_state = filters.states and filters.states.isdisjoint(counts)
        return bool(no_state or ((filters.reasons or filters.causes) and "failed" not in counts))

    def _read_candidate_pages(self, records: Records) -> Iterable[tuple[Page, Sequence[int]]]:
        filters = self.filters
        if self.page:
            return [
                (self.page, tasks.flatten_ranges(spans))
                for _, spans in tasks.split_by_page(self.iter_points())
            ]
        if records and filters.states and self.step.status.total > PAGE_SIZE:
            # State codes are much cheaper to read than records, so find the matching pages first.
            points = replace(self, filters=Filters(filters.where, filters.states)).read_ordinals()
        else:
            points = self.iter_points()
        return tasks.read_step_pages(self.connection, self.step.id, points, records)

    def read_pages(self, records: Records = None) -> Iterator[tuple[Page, Sequence[int]]]:
        """Yield each page with its ordinals that pass the filters."""
        if self.is_provably_empty():
            return
        filters = self.filters
        for page, ordinals in self._read_candidate_pages(
            records or ("all" if filters.need_attempts else None)
        ):
            page_states = {VIEWS[page.view][code] for code in set(page.codes)}
            page_states.update(map(page.get_state, page.unknown))
            if filters.states and page_states.isdisjoint(filters.states):
                continue
            if filters.need_attempts or (filters.states and not page_states <= filters.states):
                ordinals = [each for each in ordinals if matches_task(filters, page, each)]
            if filters.causes:
                ordinals = [each for each in ordinals if self._get_cause_id(page, each) in filters.causes]
            yield page, ordinals

    def _get_cause_id(self, page: Page, ordinal: int) -> str | None:
        if page.get_state(ordinal) != "failed":
            return None
        return classify_failure(page.get_attempts(ordinal)[-1], self.detail.sweep.get_point(ordinal)[1]).id

    def read_ordinals(self) -> Iterator[range]:
        """Yield the ordinals that currently pass every filter."""
        if not self.filters.depend_on_state:
            return self.iter_points()
        by_page = (ordinals for _, ordinals in self.read_pages())
        return merge_adjacent_ranges(
            span
            for each in by_page
            for span in ([each] if isinstance(each, range) else group_into_ranges(each))
        )

    def has_tasks(self) -> bool:
        """Return True if any task is selected."""
        return bool(self.count_states()) if self.has_all_points else any(self.read_ordinals())

    def count_states(self) -> Counter[str]:
        """Count the selected tasks by state."""
        if self.has_all_points:
            accepted, counts = self.filters.states, self.step.status.counts
            return Counter(
                {state: count for state, count in counts.items() if not accepted or state in accepted}
            )
        states: Counter[str] = Counter()
        for page, ordinals in self.read_pages():
            states.update(map(page.get_state, ordinals))
        return states

    def read_tasks(self, *, with_attempts: bool = True) -> Iterator[Task]:
        """Yield the selected tasks in the order of their ordinals."""
        for page, ordinals in self.read_pages("all"):
            live_results = self._read_live_results(page)
            for ordinal in ordinals:
                if with_attempts:
                    matching = page.entries.get(ordinal)
                    last, history = matching[max(matching)] if matching else None, page.get_attempts(ordinal)
                else:
                    last, history = page.latest.get(ordinal), ()
                task = self._build_task(ordinal, page, last, history)
                yield replace(task, live_result=live_results[ordinal]) if ordinal in live_results else task

    def _read_live_results(self, page: Page) -> dict[int, Row]:
        ordinals = list(page.with_live_results)
        results = tasks.read_results(self.connection, self.step.id, ordinals)
        return dict(zip(ordinals, map(parse_result, results), strict=True))

    def format_task_selector(self, index: object) -> str:
        """Return the selector of an index or index set of this step."""
        return f"{self.step.selector}.{index}"

    def describe_skip_cause(self) -> str:
        """Return the reason why tasks of this step are skipped."""
        status = self.step.status
        dependencies = [selector for option, selector in status.after if option == "after_each"]
        if dependencies and not (status.cause and self.step.view == "skipped"):
            return f"its partner in {' or '.join(dependencies)} did not succeed"
        return status.cause or "a task that it depends on did not end as it had to"

    def _build_task(
        self, ordinal: int, page: Page, last: AttemptEntry | None, history: tuple[Attempt, ...]
    ) -> Task:
        job, state, (index, params) = (
            self.job.status,
            page.get_state(ordinal),
            self.detail.sweep.get_point(ordinal),
        )
        head = job.job, self.step.status.name, ordinal, index, params, state, job.submitted_at, history
        cause, selector = (
            self.describe_skip_cause() if state == "skipped" else None,
            self.format_task_selector(index),
        )
        if last is None:
            return Task(*head, message=cause, selector=selector)
        header, record = last
        start, end = attempts.get_start_time(header, record), attempts.get_end_time(header, record)
        return Task(
            *head,
            reason=attempts.get_reason(record) if state == "failed" else None,
            exit_code=record.exit_code,
            signal=record.signal,
            node=header.node,
            attempt=record.number,
            started_at=None if start is None else to_datetime(start / 1000),
            ended_at=None if end is None else to_datetime(end / 1000),
            cpu_seconds=None if record.cpu is None else record.cpu / 1e6,
            max_rss_bytes=attempts.get_peak_memory(record),
            message=cause or record.message,
            selector=selector,
        )


def _select_part(sweep: Sweep, part: JobPart, where: dict[str, Sequence[str]]) -> Iterator[range]:
    spans, ordinal = sweep.select_ordinals(part.indices, where), part.ordinal
    if ordinal is None:
        return spans
    return (range(ordinal, ordinal + 1) for span in spans if ordinal in span)


def select_steps(
    connection: StoreConnection,
    job: JobState,
    job_parts: Sequence[JobPart],
    filters: Filters,
    spec_loader: _SpecLoader | None = None,
) -> list[StepSelection]:
    """Return the steps of `job` that `job_parts` select."""
    whole, spec_loader = (
        WHOLE_JOB in job_parts and filters == Filters(),
        spec_loader or _SpecLoader(connection, [job]),
    )
    parts_by_step = (
        (step, [p for p in job_parts if p.step in (None, step.status.name)]) for step in job.steps
    )
    return [
        StepSelection(connection, job, step, matching, filters, whole, spec_loader)
        for step, matching in parts_by_step
        if matching
    ]


def read_selected_jobs(
    connection: StoreConnection, job_parts: JobParts, filters: Filters
) -> Iterator[tuple[JobState, list[StepSelection]]]:
    """Yield the current state of each selected job, with its selected steps."""
    states = jobs.read_jobs(connection, list(job_parts))
    while chunk := list(islice(states, _BATCH_SIZE)):
        spec_loader = _SpecLoader(connection, chunk)
        for job in chunk:
            yield job, select_steps(connection, job, job_parts[job.status.job], filters, spec_loader)


def read_selected_steps(connection: StoreConnection, query: TaskQuery) -> Iterator[StepSelection]:
    """Yield the selected steps of all jobs of `query`."""
    for _, selections in read_selected_jobs(connection, query.job_parts, query.filters):
        yield from selections


def read_matching_jobs(connection: StoreConnection, query: TaskQuery) -> Iterator[JobStatus]:
    """Yield the jobs that have a selected task or are themselves in a selected state."""
    filters = query.filters
    job_states = filters.states if filters == Filters(states=filters.states) else ()
    for job, selections in read_selected_jobs(connection, query.job_parts, filters):
        if job.status.state in job_states or any(each.whole_job or each.has_tasks() for each in selections):
            yield job.status


def prefetch_pages(selections: Iterable[StepSelection], records: Records = "all") -> Iterator[StepSelection]:
    """Yield the selections that may have tasks, reading consecutive single-page steps in one call.

    The prefetched pages are not refreshed, so each selection is valid for one pass only.
    """
    batch: list[StepSelection] = []
    size = 0
    for selection in selections:
        total = selection.step.status.total
        if selection.is_provably_empty():
            continue
        if total > PAGE_SIZE or len(batch) == _BATCH_SIZE or size > 16 * PAGE_SIZE:
            yield from _attach_pages(batch, records)
            batch, size = [], 0
        if total > PAGE_SIZE:
            yield selection
        else:
            batch.append(selection)
            size += total
    yield from _attach_pages(batch, records)


def _attach_pages(batch: Sequence[StepSelection], records: Records) -> Iterator[StepSelection]:
    if batch:
        pages = tasks.read_pages(
            batch[0].connection, [(selection.step.id, 0) for selection in batch], records
        )
        yield from (replace(selection, page=page) for selection, page in zip(batch, pages, strict=True))
