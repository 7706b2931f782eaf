"""The columns of a listing of jobs."""

from collections.abc import Sequence
from datetime import date

from farm.cli.listing import Column, Listing
from farm.display.text import format_elapsed, format_state_counts, format_timestamp
from farm.model.records import JobStatus

JOBS = Listing(
    ("job", "name", "owner", "state", "counts", "total", "submitted_at", "started_at", "ended_at"),
    (
        Column("JOB", lambda job: str(job.job), right=True),
        Column("NAME", lambda job: job.name),
        Column("OWNER", lambda job: job.owner),
        Column("STATE", lambda job: job.state),
        Column("SUBMITTED", lambda job: format_timestamp(job.submitted_at), optional=True),
        Column("TIME", lambda job: format_elapsed(job.started_at, job.ended_at), right=True),
        Column("COUNTS", lambda job: format_state_counts(job.counts)),
    ),
)


def select_terminal_columns(jobs: Sequence[JobStatus], owner: str) -> dict[str, Column]:
    """Return the columns for a terminal by heading. OWNER is omitted if all `jobs` belong to `owner`."""
    columns = {column.heading: column for column in JOBS.columns}
    columns["SUBMITTED"] = Column("SUBMITTED", _format_submission_time, optional=True)
    if all(job.owner == owner for job in jobs):
        del columns["OWNER"]
    return columns


def _format_submission_time(job: JobStatus) -> str:
    local_time = job.submitted_at.astimezone()
    return f"{local_time:%H:%M:%S}" if local_time.date() == date.today() else f"{local_time:%Y-%m-%d}"
