"""Decides whether an earlier attempt consumed the upstream attempts that a new task would depend on.

An attempt is identified by its end time in microseconds, which is preserved when it is reused.
"""

import math
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import repeat

from farm.errors import InputError
from farm.model.job.pairing import Pairing, pair_sweeps
from farm.model.selectors import parse_id_selector
from farm.model.states import FINAL_STATES
from farm.protocol.query import Filters, JobPart, JobParts
from farm.service import selection_reader
from farm.service.selection_reader import StepSelection
from farm.store import attempts, jobs
from farm.store.attempts import AttemptEntry
from farm.store.connection import StoreConnection
from farm.store.submission import BoundStep, Edge
from farm.store.tasks import Records

EndTimes = Sequence[float]
"""The end time of each task that satisfies a dependency, or 0 for one that did not need to run."""
NEVER = math.inf
"""The end time of a task that has yet to run, or that will not satisfy the dependency."""


def get_attempt_end(entry: AttemptEntry) -> int:
    """Return the attempt's end time, or its claim time if its end was not observed."""
    return attempts.get_end_time(*entry) or entry[0].claimed


def _read_end_times(selection: StepSelection, edge: Edge) -> EndTimes:
    if selection.step.open:
        return [NEVER]
    # A successful job can have skipped steps, namely those with `after_fail`.
    accepts_any_state = edge.condition == "any" or (
        edge.step is None and selection.job.status.state == "succeeded"
    )
    ends = array("d", [NEVER]) * selection.step.status.total
    for page, ordinals in selection.read_pages("all"):
        for ordinal in ordinals:
            if page.get_state(ordinal) in (FINAL_STATES if accepts_any_state else ("succeeded",)):
                last = page.latest.get(ordinal)
                ends[ordinal] = get_attempt_end(last) if last else 0
    return ends


def _group_end_times(pairing: Pairing, ends: EndTimes) -> list[list[float]]:
    groups: list[list[float]] = [[] for _ in pairing.groups[::3]]
    for first, count, end in zip(pairing.up[::2], pairing.up[1::2], ends, strict=False):
        for group in range(first, first + count):
            groups[group].append(end)
    return groups


class StepInputs:
    """The upstream attempts of a new step's tasks.

    `siblings` has the end times of the job's preceding steps. `superseded` maps some of those end times to
    the claim time of a later, conflicting attempt of the same task.
    """

    def __init__(
        self,
        connection: StoreConnection,
        step: BoundStep,
        siblings: Sequence[EndTimes],
        superseded: Mapping[float, float],
    ) -> None:
        edges, self._superseded = step.edges, superseded
        self._match = next((each.match for each in step.spec.dependencies if each.match), ())
        self._common = array("d")
        self._elementwise: list[EndTimes] = []
        self._joined: list[tuple[Sequence[int], list[list[float]]]] = []
        external_parts: JobParts = {}
        for edge in edges:
            if edge.job is not None:
                external_parts.setdefault(edge.job, []).append(JobPart(edge.step_name))
        found = {
            job.status.job: steps
            for job, steps in selection_reader.read_selected_jobs(connection, external_parts, Filters())
        }
        for edge in edges:
            if edge.job is None:
                assert edge.step is not None
                upstream_ends = [siblings[edge.step - 1]]
            else:
                steps = (each for each in found.get(edge.job, ()) if edge.step in (None, each.step.number))
                upstream_ends = [
                    _read_end_times(each, edge) for each in selection_reader.prefetch_pages(steps)
                ]
            if edge.condition not in ("ok", "any") or not upstream_ends:
                self._common.append(NEVER)
            elif not edge.each:
                self._common.extend(end for ends in upstream_ends for end in ends)
            elif edge.pairing is None:
                self._elementwise.append(upstream_ends[0])
            elif len(groups := _group_end_times(edge.pairing, upstream_ends[0])) == 1:
                self._common.extend(groups[0])
            else:
                self._joined.append((edge.pairing.down, groups))

    def compile_check(self, source: StepSelection) -> Callable[[int, int, int], bool]:
        """Compile a test for equal inputs. It takes an ordinal of `source`, its start and a new ordinal."""
        upstream = _UpstreamAttempts(source, self._match)

        def get_window(ends: EndTimes) -> tuple[float, float]:
            """Return the interval in which a starting task would have read the output of these attempts."""
            first = max(ends, default=0)
            if first == NEVER or not upstream.contains(ends):
                return NEVER, NEVER
            return first, min(map(self._superseded.get, ends, repeat(NEVER)), default=NEVER)

        get_common_window = cache(lambda: get_window(self._common))
        get_group_window = cache(lambda edge, group: get_window(self._joined[edge][1][group]))

        def has_same_inputs(old_ordinal: int, started: int, ordinal: int) -> bool:
            windows, count = [get_common_window()], len(self._common) + len(self._elementwise)
            windows += [get_window([ends[ordinal]]) for ends in self._elementwise]
            for edge, (down, groups) in enumerate(self._joined):
                windows.append(get_group_window(edge, down[ordinal]))
                count += len(groups[down[ordinal]])
            return all(first <= started < last for first, last in windows) and upstream.has_upstream_count(
                old_ordinal, count
            )

        return has_same_inputs


class _UpstreamAttempts:
    """The attempts of the steps that an earlier step depended on."""

    def __init__(self, source: StepSelection, match: Sequence[str]) -> None:
        self._source, self._match = source, match

    @cached_property
    def _steps(self) -> list[tuple[str, StepSelection]]:
        """The upstream steps with their options. If any was purged it is empty, and times decide."""
        connection, source_job = self._source.connection, self._source.job
        after = [(option, parse_id_selector(text)) for option, text in self._source.step.status.after]
        ids = {selector.job or 0 for _, selector in after}
        # Reading a job costs as much as it has steps, and most steps wait for steps of their own job.
        found = {source_job.status.job: source_job}
        found |= {job.status.job: job for job in jobs.read_jobs(connection, sorted(ids - found.keys()))}
        return [
            (option, step)
            for option, upstream in (after if ids <= found.keys() else ())
            for step in selection_reader.select_steps(
                connection, found[upstream.job or 0], [JobPart(upstream.step, upstream.indices)], Filters()
            )
        ]

    @cached_property
    def _sizes(self) -> tuple[float, list[Pairing]]:
        """The number of upstream tasks common to all tasks, and the pairings that add to it per task."""
        count, pairings = 0, []
        for option, upstream in self._steps:
            if not option.startswith("after_each"):
                count += sum(map(len, upstream.iter_points()))
                continue
            match = self._match if option == "after_each" else ()
            try:
                pairing = pair_sweeps(upstream.detail.sweep, self._source.detail.sweep, match)
            except InputError:
                return math.inf, []  # It was paired by other keys.
            count += pairing is None
            pairings += [pairing] if pairing else []
        return count, pairings

    def has_upstream_count(self, ordinal: int, count: int) -> bool:
        """Return True if the task had `count` upstream tasks. With more, it read rows that are gone."""
        common_count, pairings = self._sizes
        return not self._steps or count == common_count + sum(p.groups[3 * p.down[ordinal]] for p in pairings)

    def _iter_end_times(self, records: Records) -> Iterator[float]:
        yield 0
        for selection in selection_reader.prefetch_pages((step for _, step in self._steps), records):
            for page, _ in selection.read_pages(records):
                yield from map(get_attempt_end, page.latest.values())

    @cached_property
    def _own_end_times(self) -> set[float]:
        return set(self._iter_end_times("own"))

    @cached_property
    def _all_end_times(self) -> set[float]:
        return set(self._iter_end_times("all"))

    def contains(self, ends: EndTimes) -> bool:
        # Most queries concern attempts that the job ran itself, which are cheaper to read.
        return not self._steps or self._own_end_times.issuperset(ends) or self._all_end_times.issuperset(ends)
