"""Requests that export and delete ended jobs."""

from dataclasses import dataclass
from datetime import datetime

from farm.protocol.base import Request, StreamRequest


@dataclass(frozen=True, slots=True)
class ExportJobs(StreamRequest[bytes]):
    """Yield a line of JSON for each job, each followed by a line for each of its tasks."""

    job_ids: list[int]


@dataclass(frozen=True, slots=True)
class PurgedJobs:
    """The jobs that were deleted, or that a dry run would delete."""

    job_ids: list[int]
    compaction_error: str | None = None
    """Why the store's files, which still contain the deleted data, could not be rewritten."""


@dataclass(frozen=True, slots=True)
class PurgeJobs(Request[PurgedJobs]):
    """Delete ended jobs and their logs, except those that a live job depends on."""

    end_times: dict[int, datetime]
    """`ended_at` by job id. A job that was retried since then has new records, and is kept."""
    dry_run: bool = False
