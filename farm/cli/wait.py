"""`farm wait`."""

import math
from typing import Annotated

import typer

from farm.cli.forecast import report_forecasts
from farm.cli.outcome import report_outcome
from farm.cli.selection import FilterOptions, Selectors, with_filters
from farm.client.progress import ProgressLine
from farm.display.warnings import print_warning
from farm.errors import InputError
from farm.model.units import parse_duration
lazy from farm import Selection


@with_filters
def wait_for_jobs(
    filters: FilterOptions,
    selectors: Selectors = None,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="SECONDS", help="Exit with code 124 after this time, such as 90 or 10m."),
    ] = None,
) -> None:
    """Wait until jobs or tasks have ended.

    The exit code is 0 if they all succeeded, and 1 otherwise. The wait continues across a restart of the
    store.

    Examples:
        farm wait last
        farm wait 12 13 --timeout 600
    """
    seconds = None if timeout is None else _parse_timeout(timeout)
    wait_for_selection(filters.select_required(selectors), seconds)


def wait_for_selection(selection: Selection, timeout: float | None = None) -> None:
    """Show progress until the selection has ended, and exit with 1 unless it all succeeded."""
    try:
        with ProgressLine() as line, report_forecasts(selection, line):
            progress = selection.wait(timeout, on_progress=line.draw if line.visible else None)
    except KeyboardInterrupt:
        print_warning("no longer waiting; the work goes on")
        raise
    report_outcome(selection, progress)


def _parse_timeout(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        return parse_duration(text)
    if not 0 <= seconds < math.inf:
        raise InputError(f"--timeout {text} is not a valid duration; give seconds, as in --timeout 90")
    return seconds
