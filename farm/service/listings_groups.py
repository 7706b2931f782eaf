"""Group a step's tasks by state, reading attempt records only for the tasks that may have run."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import batched, groupby

from farm.model.records import Task
from farm.model.states import FINAL_STATES
from farm.model.sweep.axes import merge_adjacent_ranges
from farm.model.sweep.product import Sweep
from farm.protocol.listings import TaskGroup
from farm.service.listings_ranges import read_state_ranges
from farm.service.selection_reader import StepSelection, prefetch_pages

_STATES_WITH_ATTEMPTS = frozenset({"running", "unknown", "succeeded", "failed", "cancelled"})
_OUTCOMES_WORST_FIRST = ("failed", "cancelled", "skipped", "succeeded")
_RANGES_PER_READ = 1000


def prefetch_single_tasks(steps: Iterable[StepSelection]) -> Iterator[StepSelection]:
    """Yield `steps`, fetching the records of consecutive started single-task steps in batches."""
    for is_single, consecutive in groupby(steps, _is_started_single_task):
        yield from (prefetch_pages if is_single else iter)(consecutive)


def read_groups(step: StepSelection, states: Sequence[str]) -> list[TaskGroup]:
    """Return, for each of `states`, a group for each task with attempts and then one for the other tasks."""
    groups: dict[str, list[TaskGroup]] = {state: [] for state in states}
    unstarted: dict[str, list[range]] = {}
    for state, ordinals, task in _read_ranges(step, states):
        if task and task.attempts:
            groups[state].append(_make_task_group(task))
        else:
            unstarted.setdefault(state, []).append(ordinals)
    for state, ranges in unstarted.items():
        groups[state].append(_make_range_group(step.detail.sweep, state, ranges))
    return [group for state_groups in groups.values() for group in state_groups]


def read_summary_group(step: StepSelection, states: Sequence[str]) -> list[TaskGroup]:
    """Return at most one group: the first unfinished one, or else a task with the worst outcome."""
    if unfinished := read_groups(step, [state for state in states if state not in FINAL_STATES]):
        return unfinished[:1]
    outcomes = [state for state in _OUTCOMES_WORST_FIRST if state in states]
    # The counts are only a hint, because the step may have finished after they were read.
    for candidates in (*([state] for state in outcomes if state in step.step.status.counts), outcomes):
        for state, ordinals, task in _read_ranges(step, candidates, ranges_per_read=1):
            if task and task.attempts:
                return [_make_task_group(task)]
            return [_make_range_group(step.detail.sweep, state, [ordinals])]
    return []


def _is_started_single_task(step: StepSelection) -> bool:
    return step.step.status.total == 1 and step.job.status.started_at is not None


def _make_task_group(task: Task) -> TaskGroup:
    return TaskGroup(task.state, (range(task.index, task.index + 1),), task.attempts, task.params)


def _make_range_group(sweep: Sweep, state: str, ordinals: list[range]) -> TaskGroup:
    merged = merge_adjacent_ranges(iter(sorted(ordinals, key=lambda span: span.start)))
    return TaskGroup(state, _convert_to_indices(sweep, merged), (), sweep.get_point(0)[1])


def _read_ranges(
    step: StepSelection, states: Collection[str], ranges_per_read: int = _RANGES_PER_READ
) -> Iterator[tuple[str, range, Task | None]]:
    """Yield (state, ordinals, task). `task` is None for a range whose records need not be read."""
    counts = step.step.status.counts
    if not states or (counts.keys() <= FINAL_STATES and counts.keys().isdisjoint(states)):
        return
    batches: Iterable[StepSelection] = [step]
    if not _is_started_single_task(step):
        can_hold_on_exit = step.job.status.started_at and step.detail.terms.hold_codes
        may_have_run = _STATES_WITH_ATTEMPTS | ({"held"} if can_hold_on_exit else set())
        with_records = []
        for ordinals, state, is_stored in read_state_ranges(step):
            if state in states and is_stored and state in may_have_run:
                with_records.append(ordinals)
            elif state in states:
                yield state, ordinals, None
        batches = map(step.with_ordinals, batched(with_records, ranges_per_read, strict=False))
    # A task's state may have changed since its range was read. The state in its record is the newer one.
    for batch in batches:
        for task in batch.read_tasks():
            if task.state in states:
                yield task.state, range(task.ordinal, task.ordinal + 1), task


def _convert_to_indices(sweep: Sweep, ordinals: Iterable[range]) -> tuple[range, ...]:
    """Convert ordinal ranges to index ranges, without visiting each task if the array is one range."""
    indices: list[range] = []
    for span in ordinals:
        if sweep.explicit_indices:
            for index in map(sweep.explicit_indices.__getitem__, span):
                _append_range(indices, range(index, index + 1))
        elif sweep.array is None:
            _append_range(indices, range(span.start + 1, span.stop + 1))
        elif len(span) == len(sweep):
            indices += sweep.array.ranges
        elif len(sweep.array.ranges) == 1 and (not sweep.axes or sweep.array.ranges[0].step == 1):
            tasks_per_index = len(sweep) // len(sweep.array)
            first, last = span.start // tasks_per_index, (span.stop - 1) // tasks_per_index
            _append_range(indices, sweep.array.ranges[0][first : last + 1])
        else:
            for index in dict.fromkeys(sweep.get_point(ordinal)[0] for ordinal in span):
                _append_range(indices, range(index, index + 1))
    return tuple(indices)


def _append_range(ranges: list[range], span: range) -> None:
    """Append `span`, or merge it into the last range if the two are contiguous."""
    if ranges and ranges[-1].step == span.step == 1 and span.start <= ranges[-1].stop:
        ranges[-1] = range(ranges[-1].start, span.stop)
    else:
        ranges.append(span)
