"""`farm failures`, and the summary that is printed after waiting for a job that failed."""

from farm.cli.listing import Listing, OutputFormat, with_output_format, write_lines
from farm.cli.selection import FilterOptions, Selectors, with_filters
lazy from farm.protocol.reports import format_failure_groups

GROUPS = Listing(("job", "step", "count", "reason", "how", "message", "params", "node", "cause", "retry"), ())
_MAX_GROUPS_SHOWN = 50


@with_output_format
@with_filters
def list_failures(filters: FilterOptions, output_format: OutputFormat, selectors: Selectors = None) -> None:
    """Group failed tasks by cause, and show how to retry each group.

    Tasks are grouped by how they ended and by their last error line, ignoring its numbers, paths and
    parameters.

    Examples:
        farm failures last
        farm failures 12:align --json
    """
    groups = filters.select_required(selectors).failures()
    if output_format == "table":
        write_lines(format_failure_groups(groups, _MAX_GROUPS_SHOWN) if groups else ["No task has failed."])
    else:
        GROUPS.write(groups, output_format)
