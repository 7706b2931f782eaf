"""Writes backups and exports, and purges jobs once their export is on disk."""

import os
import time
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from farm.client.selection import Selection
from farm.client.transport import Transport
from farm.display.warnings import print_warning
from farm.errors import InputError, RefusedError
from farm.model.atomic_files import write_atomically
from farm.model.records import Purge
from farm.model.units import parse_duration
from farm.protocol.admin import ReadBackup
from farm.protocol.archive import ExportJobs, PurgeJobs
lazy from farm.model.backup_archive import SNAPSHOT_NAME, stream_archive
lazy from farm.protocol.blobs import ExportLogs


def write_new_file(path: str | os.PathLike[str], chunks: Iterable[bytes]) -> int:
    """Atomically create a file that only its owner can read, and return its size. Never replace a file."""
    target = Path(path)
    exists_error = RefusedError(f"{target} exists, and may be the only copy of something: give another name")
    if os.path.lexists(target):
        raise exists_error
    try:
        return write_atomically(target, chunks, replace=False)
    except FileExistsError:
        raise exists_error from None
    except OSError as error:
        if error.errno is None:
            raise  # An UnreachableError from `chunks`, which is an OSError too.
        raise RefusedError(f"cannot write {target}: {error.strerror}") from None


def write_backup(transport: Transport, path: str | os.PathLike[str], *, with_output: bool) -> int:
    """Write a snapshot of the store or, `with_output`, an archive that also has the head's logs."""
    snapshot = transport.stream(ReadBackup())
    if not with_output:
        return write_new_file(path, snapshot)

    def iter_files() -> Iterator[tuple[str, Iterable[bytes]]]:
        yield SNAPSHOT_NAME, snapshot
        # The logs follow the snapshot, so that they are at least as recent as its records.
        for name, blocks in groupby(transport.stream(ExportLogs()), attrgetter("name")):
            yield name, (block.data for block in blocks)

    return write_new_file(path, stream_archive(iter_files()))


def purge_jobs(
    selection: Selection, older_than: object, export: str | os.PathLike[str] | None, dry_run: bool
) -> Purge:
    """Delete the selected jobs that have ended, after writing their records to `export`."""
    if not selection.is_whole_jobs:
        raise InputError("only whole jobs are purged: give ids, names or patterns, without steps or tasks")
    cutoff = None if older_than is None else time.time() - parse_duration(older_than)
    transport, statuses = selection.transport, {status.job: status for status in selection.jobs()}
    end_times = {
        job_id: status.ended_at
        for job_id, status in statuses.items()
        if status.ended_at and (cutoff is None or status.ended_at.timestamp() <= cutoff)
    }
    job_ids = transport.send(PurgeJobs(end_times, dry_run=True)).job_ids
    if not dry_run:
        if job_ids and export is not None:
            write_new_file(export, transport.stream(ExportJobs(job_ids)))
        purged = transport.send(PurgeJobs({job_id: end_times[job_id] for job_id in job_ids}))
        job_ids = purged.job_ids
        if error := purged.compaction_error:
            print_warning(
                f"purged data remains on disk until another `farm purge` rewrites the store: {error}"
            )
    return Purge(
        jobs=job_ids,
        tasks=sum(statuses[job_id].total for job_id in job_ids),
        live=[job_id for job_id, status in statuses.items() if not status.ended_at and cutoff is None],
        needed=sorted(end_times.keys() - job_ids),
    )
