"""Groups failed tasks by cause, and builds the command that retries each group."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache

from farm.model.failure_causes import FailureCause, classify_failure
from farm.model.job.scheduling import format_option_value, get_template_limit
from farm.model.records import Task
from farm.model.sweep.indices import IndexSet
from farm.model.units import format_duration, format_size, parse_duration, parse_size
from farm.protocol.query import Filters
from farm.protocol.reports import FailureGroup
from farm.service.filters import intersect_where_values
from farm.service.selection_reader import StepSelection
from farm.store import nodes, settings

_MAX_EXAMPLES = 8


class _GroupBuilder:
    """Accumulates a group in constant memory."""

    def __init__(self, first: Task) -> None:
        self.count, self.examples = 1, [first]
        self.params, self.node, self.same_message = first.params, first.node, True

    def add_task(self, task: Task) -> None:
        self.count += 1
        if len(self.examples) < _MAX_EXAMPLES:
            self.examples.append(task)
        self.params = {name: value for name, value in self.params.items() if task.params[name] == value}
        self.node = self.node if task.node == self.node else None
        self.same_message &= task.message == self.examples[0].message


def _format_selector(selection: StepSelection, indices: IndexSet | None) -> str:
    return selection.step.selector if indices is None else selection.format_task_selector(indices)


def _format_selection(selection: StepSelection) -> list[str]:
    """Return the command-line arguments that reproduce `selection`, without its reason and cause filters."""
    arguments = [_format_selector(selection, job_part.indices) for job_part in selection.job_parts]
    for name, values in intersect_where_values(selection.filters, selection.detail.sweep).items():
        arguments += (argument for value in values for argument in ("--where", f"{name}={value}"))
    return arguments + ["--ran-on", ",".join(sorted(selection.filters.nodes))] * bool(selection.filters.nodes)


def _format_doubled_limit(selection: StepSelection, option: str, amount: float) -> list[str]:
    """Return the arguments that request twice `amount`, capped by the step's templates."""
    maximum = get_template_limit(
        option, selection.detail.requested, settings.get_cached_config(selection.connection)[1]
    )
    format_value, parse_value = (
        (format_size, parse_size) if option == "mem" else (format_duration, parse_duration)
    )
    if parse_value(text := format_value(2 * amount)) > maximum:
        text = format_option_value(option, int(maximum) if option == "mem" else maximum)
    return [f"--{option}", text] if maximum > amount else []


def _format_retry_command(
    selection: StepSelection, cause: FailureCause, group: _GroupBuilder, reason_counts: Counter[str]
) -> str:
    """Return the simplest command that retries exactly `group`. `reason_counts` counts groups by reason."""
    sweep, scheduling, arguments = (
        selection.detail.sweep,
        selection.detail.terms,
        _format_selection(selection),
    )
    has_all_causes = not selection.filters.causes
    if has_all_causes and reason_counts[cause.reason] == 1:
        arguments += ["--reason", cause.reason] * bool(len(reason_counts) > 1 or selection.filters.reasons)
    elif group.count == len(group.examples) and not (sweep.array and sweep.axes):
        arguments = [
            _format_selector(selection, IndexSet.parse(",".join(str(task.index) for task in group.examples)))
        ]
    else:
        arguments += ["--cause", cause.id]
    # A task that escalates has already failed at `max_mem` or `max_time`.
    if cause.reason == "memory" and scheduling.mem:
        arguments += _format_doubled_limit(selection, "mem", scheduling.max_mem or scheduling.mem)
    if cause.reason == "timeout" and scheduling.time:
        arguments += _format_doubled_limit(selection, "time", scheduling.max_time or scheduling.time)
    return shlex.join(["farm", "retry", *arguments])


def _group_step_failures(
    selection: StepSelection, has_multiple_nodes: Callable[[], bool]
) -> Iterator[FailureGroup]:
    """Yield the groups of one step, the largest first."""
    groups: dict[FailureCause, _GroupBuilder] = {}
    for task in replace(
        selection, filters=selection.filters & Filters(states=frozenset({"failed"}))
    ).read_tasks():
        cause = classify_failure(task.attempts[-1], task.params)
        if cause in groups:
            groups[cause].add_task(task)
        else:
            groups[cause] = _GroupBuilder(task)

    @cache
    def is_varying(name: str) -> bool:
        values = selection.detail.sweep.get_axis(name).iter_column(name)
        first = next(values)
        return any(value != first for value in values)

    reason_counts = Counter(cause.reason for cause in groups)
    for cause, group in sorted(groups.items(), key=lambda item: -item[1].count):
        first, has_multiple_tasks = group.examples[0], group.count > 1
        yield FailureGroup(
            job=first.job,
            step=first.step,
            count=group.count,
            reason=cause.reason,
            how=cause.how,
            message=first.message if group.same_message else cause.normalized_message,
            params={
                name: value for name, value in group.params.items() if has_multiple_tasks and is_varying(name)
            },
            node=group.node if has_multiple_tasks and group.node and has_multiple_nodes() else None,
            cause=cause.id,
            retry=""
            if selection.step.calls
            else _format_retry_command(selection, cause, group, reason_counts),
            examples=tuple(group.examples),
            selector=selection.step.selector,
        )


def group_failures(selections: Iterable[StepSelection]) -> list[FailureGroup]:
    """Return the groups of all steps, the largest first."""
    failing = [selection for selection in selections if "failed" in selection.step.status.counts]
    has_multiple_nodes = cache(lambda: len(nodes.read_nodes(failing[0].connection)) > 1)
    groups = (group for selection in failing for group in _group_step_failures(selection, has_multiple_nodes))
    return sorted(groups, key=lambda group: -group.count)
