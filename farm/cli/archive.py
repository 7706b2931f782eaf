"""`farm backup`, `restore`, `repair` and `purge`."""

from typing import Annotated

import typer

from farm.cli.selection import Selectors, connect
from farm.display.text import format_bytes, format_count
from farm.display.warnings import print_warning
from farm.model.values import format_names
lazy from farm.embedded import lifecycle


def back_up_store(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file that does not exist.")],
    with_output: Annotated[
        bool, typer.Option("--with-output", help="Write a ZIP file that also has the head's output.")
    ] = False,
) -> None:
    """Write a consistent snapshot of the store while the farm runs.

    The file contains jobs' scripts and environments, so only you may read it.

    Examples:
        farm backup farm-2030-01-31.rdb
        farm backup farm-2030-01-31.zip --with-output
    """
    print_warning(f"wrote {format_bytes(connect().backup(file, with_output=with_output))} to {file}")


def restore_store(file: Annotated[str, typer.Argument(metavar="FILE", help="From `farm backup`.")]) -> None:
    """Replace the embedded farm's store with a backup.

    The farm must be down. Its current data is moved to another directory, not deleted. After `farm up`, tasks
    that had not ended when the backup was made run again.

    Examples:
        farm restore farm-2030-01-31.rdb
    """
    previous_directory = lifecycle.restore_backup(file)
    print_warning(
        "restored; `farm up` starts the farm"
        + (f". Its former data are in {previous_directory}" if previous_directory else "")
    )


def repair_store(
    empty: Annotated[
        bool, typer.Option("--empty", help="Recover nothing, and start without any job.")
    ] = False,
) -> None:
    """Recover the embedded farm's store after its files were damaged.

    The farm must be down. Every write before the first damage is recovered, and the damaged files are kept.

    Examples:
        farm repair
    """
    repair = lifecycle.repair_store(empty=empty)
    if repair is None:
        print_warning("no damage was found, and nothing was changed")
        return
    if empty:
        print_warning("the store is empty; `farm up` starts the farm")
    elif repair.complete:
        print_warning("repaired without loss; `farm up` starts the farm")
    else:
        print_warning(
            "repaired up to the first damage. Later writes are lost, so recent jobs may be missing and "
            "tasks may run again. `farm up --no-node` lets you inspect the store before any task starts"
        )
    if repair.previous_directory:
        print_warning(f"the previous files are in {repair.previous_directory}")


def _report_kept_jobs(job_ids: list[int], reason: str) -> None:
    if job_ids:
        print_warning(f"kept {format_count(len(job_ids), 'job')} {reason}: {format_names(job_ids)}")


def purge_jobs(
    selectors: Selectors = None,
    user: Annotated[
        str | None, typer.Option("-u", "--user", metavar="NAME", help="This owner's jobs, or `all`.")
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Only jobs that ended at least this long ago.")
    ] = None,
    export: Annotated[
        str | None, typer.Option(metavar="FILE", help="First write their records to this new file.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the jobs and change nothing.")] = False,
) -> None:
    """Delete ended jobs, with their records and logs.

    Jobs that have not ended are kept, as are their dependencies and any job whose tasks a kept job has
    reused. Files that tasks wrote, or that `--stdout` and `--stderr` name, are never deleted.

    Examples:
        farm purge 12-40
        farm purge --older-than 30d --user all --export 2030-01.jsonl
    """
    result = connect().purge(
        *selectors or (), user=user, older_than=older_than, export=export, dry_run=dry_run
    )
    summary = f"{format_count(len(result.jobs), 'job')} with {format_count(result.tasks, 'task')}"
    print(
        "No job to purge."
        if not result.jobs
        else f"Would purge {summary}."
        if dry_run
        else f"Purged {summary}."
    )
    _report_kept_jobs(result.live, "not yet ended")
    _report_kept_jobs(result.needed, "needed by a live job, or by one that reused its tasks")
