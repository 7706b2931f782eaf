"""`farm cancel`, `hold` and `release`."""

from typing import Annotated

import typer

from farm.cli.selection import FilterOptions, Selectors, with_filters
from farm.display.text import format_count, format_state_counts
from farm.display.warnings import print_warning
from farm.model.records import Change
from farm.model.selectors import parse_selector
lazy from farm import Selection

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only count the tasks; change nothing.")]

_PRECONDITIONS = {
    "cancel": "cancel applies only to tasks that have not ended",
    "hold": "hold applies only to queued and waiting tasks",
    "release": "release applies only to held tasks",
    "retry": "retry applies to failed tasks or to --state succeeded; "
    "cancelled work must be submitted again, with `farm resubmit`",
    "alter": "alter applies only to tasks that have not started",
}


def report_change(
    selection: Selection,
    change: Change,
    verb: str,
    past_tense: str,
    *,
    dry_run: bool,
    allow_empty: bool = False,
) -> None:
    """Print the size of `change`. An empty one exits with 1, unless `dry_run` or `allow_empty` is set."""
    if change.tasks or change.jobs:
        summary = f"{format_count(change.tasks, 'task')} in {format_count(change.jobs, 'job')}"
        print(f"Would {verb} {summary}." if dry_run else f"{past_tense} {summary}.")
        return
    print(f"No task to {verb}.", flush=True)
    counts = format_state_counts(selection.progress().counts)
    print_warning(
        f"the selection has {counts}; {_PRECONDITIONS[verb]}" if counts else "no task matches the selection"
    )
    if not (dry_run or allow_empty):
        raise typer.Exit(1)


@with_filters
def cancel_tasks(
    filters: FilterOptions,
    selectors: Selectors = None,
    conditions: Annotated[
        list[str] | None,
        typer.Option(
            "--filter",
            metavar="TEST",
            help="Only tasks whose results so far pass, as in 'loss>2'. Repeatable.",
        ),
    ] = None,
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="Return without waiting for the processes to end.")
    ] = False,
    dry_run: DryRun = False,
) -> None:
    """Cancel jobs or tasks atomically.

    No selected task starts after this command returns. Running tasks receive SIGTERM, and SIGKILL after their
    `--grace` period.

    Examples:
        farm cancel 12
        farm cancel 'sweep-*' --where lr=0.1
        farm cancel sweep --filter 'epoch>=5' --filter 'loss>2'
        farm cancel --user ada --state queued --dry-run
    """
    selection = filters.select_required(selectors)
    change = selection.cancel(wait=not no_wait, dry_run=dry_run, filter=conditions or ())
    # Scripts clean up with a pattern, which is not a mistake when all of its jobs have already ended.
    has_pattern = any(parse_selector(selector).pattern for selector in selectors or ())
    past_tense = "Cancelling" if no_wait else "Cancelled"
    report_change(selection, change, "cancel", past_tense, dry_run=dry_run, allow_empty=has_pattern)


@with_filters
def hold_tasks(filters: FilterOptions, selectors: Selectors = None, dry_run: DryRun = False) -> None:
    """Keep pending tasks from starting until they are released.

    Running tasks continue.

    Examples:
        farm hold 12
        farm hold 12.500-1000
    """
    selection = filters.select_required(selectors)
    report_change(selection, selection.hold(dry_run=dry_run), "hold", "Held", dry_run=dry_run)


@with_filters
def release_tasks(filters: FilterOptions, selectors: Selectors = None, dry_run: DryRun = False) -> None:
    """Release held tasks, so that they can start.

    Examples:
        farm release 12
    """
    selection = filters.select_required(selectors)
    report_change(selection, selection.release(dry_run=dry_run), "release", "Released", dry_run=dry_run)
