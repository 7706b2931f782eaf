"""Summarize the tasks that did not succeed after a wait, and set the exit code."""

from contextlib import suppress

import typer

from farm.display.text import format_count, format_state_counts
from farm.display.warnings import print_warning
from farm.errors import FarmError, PermissionDeniedError
from farm.model.records import Progress
lazy from farm import Selection
lazy from farm.protocol.reports import ListLeftovers, format_failure_groups

_MAX_GROUPS_SHOWN = 5


def _report_leftovers(selection: Selection) -> None:
    """Name the tasks that succeeded although processes of theirs were terminated."""
    for first, count in selection.transport.send(ListLeftovers(selection.query)):
        others = f", and likewise for {format_count(count - 1, 'other task')}" if count > 1 else ""
        print_warning(f"task {first.selector} succeeded; farm {first.message}{others}")


def report_outcome(selection: Selection, progress: Progress) -> None:
    """Return if all tasks succeeded. Otherwise print a summary and exit with code 1."""
    # The outcome is known, so a purge or an outage of the store must not change the exit code.
    with suppress(FarmError):
        _report_leftovers(selection)
    if progress.succeeded:
        return
    job_ids = selection.job_ids
    subject = f"job {job_ids[0]}" if len(job_ids) == 1 else f"{len(job_ids):,} jobs"
    lines = [f"{subject}: {format_state_counts(progress.counts)}"]
    if progress.news:
        lines.append(f"  {progress.news}")
    if "failed" in progress.counts:
        try:
            groups = selection.failures()
        except PermissionDeniedError:
            groups = []
        lines += [f"  {line}" for line in format_failure_groups(groups, _MAX_GROUPS_SHOWN)]
        for group in groups[:1]:
            first = group.examples[0].selector
            lines.append(f"`farm logs {first} --stderr` shows a task's errors in full.")
    elif len(job_ids) == 1:
        lines.append(f"`farm why {job_ids[0]}` explains.")
    print_warning("\n".join(lines))
    raise typer.Exit(1)
