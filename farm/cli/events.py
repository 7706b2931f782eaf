"""`farm events`."""

from typing import Annotated

import typer

from farm.cli.listing import Column, Listing, OutputFormat, with_output_format
from farm.cli.selection import FilterOptions, Selectors, with_filters
from farm.display.text import format_pairs, format_timestamp

EVENTS = Listing(
    ("at", "job", "step", "index", "params", "state", "node"),
    (
        Column("AT", lambda event: format_timestamp(event.at), width=19),
        Column("KIND", lambda event: "job" if event.index is None else "task"),
        Column("NAME", lambda event: event.selector, width=10),
        Column("STATE", lambda event: event.state, width=10),
        Column("NODE", lambda event: event.node or "", width=8),
        Column("PARAMS", lambda event: format_pairs(event.params)),
    ),
)


@with_output_format
@with_filters
def list_events(
    filters: FilterOptions,
    output_format: OutputFormat,
    selectors: Selectors = None,
    follow: Annotated[
        bool, typer.Option("-f", "--follow", help="Keep printing changes as they occur.")
    ] = False,
) -> None:
    """List the state changes of jobs and tasks.

    The listing starts with the current states. A job's final event follows those of its tasks.

    Examples:
        farm events -f
        farm events 12 -f --json
    """
    EVENTS.write(filters.select(selectors).events(follow=follow), output_format, live=follow)
