"""`farm tasks`."""

from farm.cli.listing import Column, Listing, OutputFormat, with_output_format
from farm.cli.selection import FilterOptions, Selectors, with_filters
from farm.display.text import (
    format_bytes,
    format_elapsed,
    format_pairs,
    format_reason,
    format_result,
    format_seconds,
)
from farm.model.records import Task


def _format_duration(task: Task) -> str:
    # If an attempt's end was not observed, its duration is unknown.
    return format_elapsed(task.started_at, task.ended_at) if task.ended_at or task.state == "running" else ""


TASKS = Listing(
    (
        *("job", "step", "index", "params", "state", "reason", "exit_code", "signal", "node", "attempt"),
        *("submitted_at", "started_at", "ended_at", "cpu_seconds", "max_rss_bytes", "live_result"),
    ),
    (
        Column("TASK", lambda task: task.selector),
        Column("STATE", lambda task: task.state),
        Column("REASON", lambda task: format_reason(task.reason, task.exit_code, task.signal)),
        Column("NODE", lambda task: task.node or ""),
        Column("ATTEMPT", lambda task: str(task.attempt or ""), right=True, optional=True),
        Column("TIME", _format_duration, right=True),
        Column("CPU", lambda task: format_seconds(task.cpu_seconds), right=True, optional=True),
        Column("MEMORY", lambda task: format_bytes(task.max_rss_bytes), right=True),
        Column("RESULT", lambda task: format_result(task.live_result), optional=True),
        Column("PARAMS", lambda task: format_pairs(task.params)),
    ),
)


@with_output_format
@with_filters
def list_tasks(filters: FilterOptions, output_format: OutputFormat, selectors: Selectors = None) -> None:
    """List tasks, with the outcome and usage of each.

    Examples:
        farm tasks last
        farm tasks 12 --state failed
        farm tasks sweep --where lr=3e-4 --csv
    """
    TASKS.write(filters.select_required(selectors).tasks(with_attempts=False), output_format)
