"""Which jobs `farm status` lists."""

from collections import deque
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from farm.cli.selection import FilterOptions
from farm.model.records import JobStatus
from farm.protocol.query import TaskQuery
from farm.protocol.selection import FindJobs
lazy from farm import Client, Selection

_RECENT_ENDED_JOBS = 5


class JobScope(NamedTuple):
    """The options of `farm status`. `is_recent` selects only live jobs and the last few that ended."""

    selectors: list[str] | None
    filters: FilterOptions
    since: datetime | None
    limit: int | None
    is_recent: bool

    def select_jobs(self, client: Client) -> Selection:
        """Return a selection that includes the jobs in scope, reading only indexes where possible."""
        if self.is_recent:
            request = FindJobs(self.filters.user, live=True, ended_count=_RECENT_ENDED_JOBS)
            return Selection(client.transport, TaskQuery.from_job_ids(client.transport.send(request)))
        selection = self.filters.select(self.selectors, client)
        if self.limit and not self.since and selection.is_whole_jobs:
            return Selection(client.transport, TaskQuery.from_job_ids(selection.job_ids[-self.limit :]))
        return selection

    def read_jobs(self, selection: Selection) -> Iterable[JobStatus]:
        """Return the jobs of `selection` that pass `since` and `limit`."""
        jobs: Iterable[JobStatus] = selection.jobs()
        if since := self.since:
            jobs = (job for job in jobs if job.ended_at is None or job.ended_at >= since)
        return deque(jobs, maxlen=self.limit) if self.limit else jobs
