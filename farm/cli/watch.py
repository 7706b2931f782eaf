"""`farm status --watch`."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

lazy from rich.live import Live
lazy from rich.text import Text

from farm.cli.job_columns import JOBS, select_terminal_columns
from farm.cli.job_scope import JobScope
from farm.cli.listing import Column, OutputFormat, format_table_lines
from farm.cli.selection import connect
from farm.client.progress import RateEstimator, format_progress_bar
from farm.display.text import format_count, format_state_counts, is_terminal
from farm.errors import NotFoundError, UnreachableError
from farm.model.records import JobStatus, NodeStatus
from farm.model.states import count_final
lazy from farm import Client


class _Snapshot(NamedTuple):
    jobs: list[JobStatus]
    nodes: list[NodeStatus]
    is_reachable: bool = True


def watch_jobs(scope: JobScope, output_format: OutputFormat) -> None:
    client = connect()
    snapshots = _poll_snapshots(client, scope)
    with suppress(KeyboardInterrupt):
        if output_format == "table" and is_terminal(sys.stdout):
            _draw_overview(snapshots, client.owner)
        else:
            JOBS.write(_iterate_changed_jobs(snapshots), output_format, live=True)


def _poll_snapshots(client: Client, scope: JobScope) -> Iterator[_Snapshot]:
    """Yield a snapshot about once a second. Selectors are resolved once; without any, new jobs appear."""
    selection = scope.select_jobs(client)
    snapshot = _Snapshot([], [])
    while True:
        started_at = time.monotonic()
        try:
            jobs = scope.read_jobs(selection if scope.selectors else scope.select_jobs(client))
            snapshot = _Snapshot(list(jobs), client.nodes())
        except NotFoundError:
            snapshot = _Snapshot([], snapshot.nodes)
        except UnreachableError:
            snapshot = snapshot._replace(is_reachable=False)
        yield snapshot
        if scope.selectors and snapshot.is_reachable and all(job.final for job in snapshot.jobs):
            return
        # Sleeping four times as long as the read took limits the load on the store.
        time.sleep(max(1, 4 * (time.monotonic() - started_at)) if snapshot.is_reachable else 1)


def _iterate_changed_jobs(snapshots: Iterable[_Snapshot]) -> Iterator[JobStatus]:
    shown: dict[int, JobStatus] = {}
    for snapshot in snapshots:
        yield from (job for job in snapshot.jobs if shown.get(job.job) != job)
        shown = {job.job: job for job in snapshot.jobs}


def _draw_overview(snapshots: Iterable[_Snapshot], owner: str) -> None:
    estimators: defaultdict[int, RateEstimator] = defaultdict(RateEstimator)
    with Live(auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
        for snapshot in snapshots:
            lines = _format_overview(snapshot, estimators, owner, row_count=max(live.console.height - 6, 1))
            live.update(Text.from_ansi("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)


def _format_progress(job: JobStatus) -> str:
    # An Executor's job has no tasks until its first call.
    done, total = (count_final(job.counts), job.total) if job.total else (job.final, 1)
    return f"{format_progress_bar(done, total, 10)} {100 * done // total}%"


def _format_overview(
    snapshot: _Snapshot, estimators: defaultdict[int, RateEstimator], owner: str, row_count: int
) -> Iterator[str]:
    yield (
        _format_node_summary(snapshot.nodes)
        if snapshot.is_reachable
        else "The farm does not answer; still trying."
    )
    yield ""
    # If not all jobs fit, running jobs are shown first, then pending ones, then ended ones.
    visible_jobs = sorted(snapshot.jobs, key=lambda job: (job.state != "running", job.final, -job.job))[
        :row_count
    ]
    estimates = {
        job.job: estimators[job.job].estimate(count_final(job.counts), job.total) for job in visible_jobs
    }
    job_columns = select_terminal_columns(visible_jobs, owner)
    columns = [
        *(column for heading, column in job_columns.items() if heading in ("JOB", "NAME", "OWNER", "STATE")),
        Column("PROGRESS", _format_progress),
        Column("RATE", lambda job: estimates[job.job][0], right=True, optional=True),
        Column("LEFT", lambda job: estimates[job.job][1], right=True),
        job_columns["COUNTS"],
    ]
    yield from format_table_lines(columns, sorted(visible_jobs, key=lambda job: job.job), truncate=True)
    if hidden_count := len(snapshot.jobs) - len(visible_jobs):
        yield f"and {format_count(hidden_count, 'more job')}"


def _format_node_summary(nodes: list[NodeStatus]) -> str:
    if not nodes:
        return "No nodes; `farm node start` adds one."
    used = sum(node.used_slots for node in nodes)
    slots = sum(node.slots if node.state == "up" else node.used_slots for node in nodes)
    state_counts = format_state_counts(Counter(node.state for node in nodes))
    return f"Nodes: {state_counts}. Slots: {used:,} of {slots:,} in use."
