"""`farm usage`."""

from types import SimpleNamespace
from typing import Annotated

import typer

from farm.cli.listing import Column, Listing, OutputFormat, with_output_format
from farm.cli.selection import FilterOptions, Selectors, with_filters
from farm.display.text import format_bytes, format_seconds
from farm.model.records import Usage, to_json_value

_FIELDS = (
    *("attempts", "succeeded", "failed", "unmeasured"),
    *("seconds", "slot_seconds", "cpu_seconds", "max_rss_bytes"),
    *("gpu_seconds", "running", "running_slot_seconds", "running_gpu_seconds", "utilization"),
)
_COLUMNS = (
    Column("ATTEMPTS", lambda row: str(row.attempts), right=True),
    Column("SUCCEEDED", lambda row: str(row.succeeded), right=True),
    Column("FAILED", lambda row: str(row.failed), right=True),
    Column("UNMEASURED", lambda row: str(row.unmeasured), right=True, optional=True),
    Column("TIME", lambda row: format_seconds(row.seconds), right=True),
    Column("SLOT TIME", lambda row: format_seconds(row.slot_seconds), right=True),
    Column("CPU", lambda row: format_seconds(row.cpu_seconds), right=True),
    Column("GPU TIME", lambda row: format_seconds(row.gpu_seconds) if row.gpu_seconds else "", right=True),
    Column("PEAK MEMORY", lambda row: format_bytes(row.max_rss_bytes), right=True),
    Column("RUNNING", lambda row: str(row.running or ""), right=True),
    Column(
        "RUNNING SLOT TIME",
        lambda row: format_seconds(row.running_slot_seconds) if row.running_slot_seconds else "",
        right=True,
    ),
    Column(
        "UTILIZATION", lambda row: "" if row.utilization is None else f"{row.utilization:.1%}", right=True
    ),
)


@with_output_format
@with_filters
def report_usage(
    filters: FilterOptions,
    output_format: OutputFormat,
    selectors: Selectors = None,
    by: Annotated[
        str, typer.Option(metavar="KEY,...", help="Group by owner, job, node, group, month, week or day.")
    ] = "owner",
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Only attempts started since this date, time or age.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Only attempts started earlier.")] = None,
) -> None:
    """Report accounting totals: the time and memory that attempts have used.

    Without a selector or `--user`, all users' jobs are included. Purged jobs are included, as job 0, unless
    there is a selector or a filter other than `--user`. An attempt that is still running, or whose end was
    not observed, counts as unmeasured; the time of running attempts is shown separately. For this command,
    `--ran-on` selects every attempt on those nodes.

    Examples:
        farm usage
        farm usage --by owner,month
        farm usage --by node --since 7d
        farm usage 'sweep-*' --by job --csv
    """
    filters = filters if selectors else filters._replace(user=filters.user or "all")
    # A selector matches even if no task's last attempt was on the node.
    selection = filters._replace(ran_on=()).select(selectors).filter(ran_on=filters.ran_on)
    is_unfiltered = not (selectors or any(filters._replace(user=None)))
    totals = selection.usage(by, since, until, purged_user=filters.user if is_unfiltered else None)
    names = list(dict.fromkeys(name.strip() for name in by.split(",")))
    listing = Listing((*names, *_FIELDS), (*map(_build_key_column, names), *_COLUMNS))
    listing.write((_build_row(names, total) for total in totals), output_format)


def _build_key_column(name: str) -> Column:
    return Column(name.upper(), lambda row: str(getattr(row, name)))


def _build_row(names: list[str], total: Usage) -> SimpleNamespace:
    values = total.key if isinstance(total.key, tuple) else (total.key,)
    return SimpleNamespace(**to_json_value(total), **dict(zip(names, values, strict=True)))
