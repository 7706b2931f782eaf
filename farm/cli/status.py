"""`farm status`."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from farm.cli.job_columns import JOBS, select_terminal_columns
from farm.cli.job_scope import JobScope
from farm.cli.listing import Column, OutputFormat, format_table_lines, with_output_format, write_lines
from farm.cli.selection import FilterOptions, Selectors, connect, with_filters
from farm.client.arguments import parse_past_time
from farm.display.text import format_count, format_state_counts
from farm.model.records import JobStatus
lazy from farm import Client
lazy from farm.cli.watch import watch_jobs


@with_output_format
@with_filters
def list_jobs(
    filters: FilterOptions,
    output_format: OutputFormat,
    selectors: Selectors = None,
    watch: Annotated[
        bool,
        typer.Option("-w", "--watch", help="Refresh until Ctrl-C, or until the selected jobs have ended."),
    ] = False,
    show_all: Annotated[
        bool, typer.Option("-a", "--all", help="Also list older jobs on a terminal.")
    ] = False,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Omit jobs that ended before this date, or this long ago, as in 2d."
        ),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=10**9, help="List only the N newest jobs.")
    ] = None,
) -> None:
    """List jobs, with their task counts by state.

    On a terminal, your live jobs and the last five that ended are listed by default, and a single job has a
    row for each of its steps. Output that is piped, `--json` and `--csv` list all your jobs.

    On a terminal, `--watch` shows an overview with progress, rate, remaining time and node load. Otherwise it
    writes a job's row whenever the row changes.

    Examples:
        farm status
        farm status --since 2d --limit 50
        farm status --user all --state running --json
        farm status --watch
    """
    is_interactive = output_format == "table" and sys.stdout.isatty()
    has_criteria = bool(selectors or show_all or since or limit or any(filters._replace(user=None)))
    scope = JobScope(
        selectors, filters, parse_past_time("--since", since), limit, is_interactive and not has_criteria
    )
    if watch:
        watch_jobs(scope, output_format)
        return
    client = connect()
    jobs = scope.read_jobs(scope.select_jobs(client))
    if is_interactive:
        write_lines(_format_terminal_status(client, scope, list(jobs)))
    else:
        JOBS.write(jobs, output_format)


def _format_terminal_status(client: Client, scope: JobScope, jobs: list[JobStatus]) -> Iterator[str]:
    if not jobs:
        yield "No jobs yet; `farm submit -- COMMAND` submits one." if scope.is_recent else "No job matches."
        return
    yield from format_table_lines(list(select_terminal_columns(jobs, client.owner).values()), jobs)
    if len(jobs) == 1 and len((job := jobs[0]).steps) > 1:
        step_columns = [
            Column("STEP", lambda step: f"{job.job}:{step.name}"),
            Column("TASKS", lambda step: f"{step.total:,}", right=True),
            Column("COUNTS", lambda step: format_state_counts(step.counts)),
        ]
        yield ""
        yield from format_table_lines(step_columns, job.steps)
    if scope.is_recent and (older_count := len(client.find_jobs(scope.filters.user).job_ids) - len(jobs)) > 0:
        yield f"and {format_count(older_count, 'older job')}; --all, --since or --limit lists more"
