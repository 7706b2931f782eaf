"""A cached summary of every job and node, for totals that would be too slow to compute for each request."""

import time
from collections import Counter, deque
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import chain, islice
from typing import NamedTuple

from prometheus_client import Histogram

from farm.client.client import Client
from farm.client.progress import RateEstimator
from farm.model.records import JobStatus, NodeStatus
from farm.model.states import FINAL_STATES, count_final
from farm.monitor.queries import read_jobs
from farm.protocol.monitoring import GetEventPosition, GetStoreClock, ListRecentJobs, SearchJobs

HISTORY_SECONDS = 120
COMPLETED_STATES = ("succeeded", "failed")
"""The final states of tasks that ran until they exited."""
_MAX_JOBS_PER_UPDATE = 2000
# Purging emits no event, so the job ids are listed at this interval to detect it.
_JOB_LISTING_SECONDS = 10
_WAIT_HISTOGRAM = Histogram(
    "farm_job_wait_seconds",
    "Time from a job's submission to the start of its first task",
    buckets=(0.01, 0.1, 1, 10, 60, 300, 1800, 3600, 4 * 3600, 86_400),
)


class JobSummary(NamedTuple):
    """A job's progress. `pending_since` is its submission time, or None once a task has started."""

    state: str
    counts: dict[str, int]
    pending_since: datetime | None
    rate: str
    time_remaining: str


def count_completed(counts: dict[str, int]) -> int:
    """Return the number of tasks in `COMPLETED_STATES`."""
    return sum(counts.get(state, 0) for state in COMPLETED_STATES)


class FarmSummary:
    """Only the poller's thread writes it. Other threads must copy `jobs` and `history` before iterating."""

    def __init__(self, client: Client) -> None:
        self._client = client
        # These two dicts are ordered sets of job ids. Changed jobs are read before unverified ones.
        self._changed_ids: dict[int, None] = {}
        self._unverified_ids: dict[int, None] = {}
        self._clock_offset = 0.0
        self._rate_estimators: dict[int, RateEstimator] = {}
        self._task_counts: Counter[str] = Counter()
        self._next_listing_time = 0.0
        self._completed_count = 0
        self._started_at = client.transport.send(GetEventPosition()).timestamp
        self.node_read_seconds = 0.0
        """The duration of the last read of the nodes, which grows with the number of busy slots."""
        self.jobs: dict[int, JobSummary] = {}
        self.task_counts: dict[str, int] | None = None
        """The number of tasks in each state, or None until every job has been read."""
        self.nodes: list[NodeStatus] | None = None
        """None while the store is unreachable."""
        self.history: deque[tuple[float, int]] = deque(maxlen=HISTORY_SECONDS)
        """Pairs of a monotonic time and the cumulative number of completed tasks."""

    def get_store_time(self) -> datetime:
        """Return the current time by the store's clock, from which all stored timestamps come."""
        return datetime.fromtimestamp(time.time() + self._clock_offset, UTC)

    def invalidate_jobs(self, since: datetime) -> None:
        """Schedule a read of every job that may have changed, because events after `since` were missed."""
        recent = self._client.transport.send(ListRecentJobs(since))
        self._changed_ids |= dict.fromkeys(recent.ended or ())
        cached_ids = (
            job_id
            for job_id, job in self.jobs.items()
            if recent.ended is None or job.state not in FINAL_STATES
        )
        self._unverified_ids |= dict.fromkeys([*cached_ids, *recent.live])
        self._next_listing_time = 0

    def update(self, changed_ids: Iterable[int]) -> list[JobStatus]:
        """Read the nodes and the outdated jobs. Return those jobs, without final ones on the first call."""
        self._changed_ids |= dict.fromkeys(changed_ids)
        start_time = time.monotonic()
        nodes = self._client.nodes()
        self.node_read_seconds = time.monotonic() - start_time
        self._clock_offset = self._client.transport.send(GetStoreClock()) - time.time()
        if time.monotonic() >= self._next_listing_time:
            self._reconcile_job_ids()
        # No event is emitted when a node becomes silent, so running jobs are always read.
        running_ids = {allocation.job for node in nodes for allocation in node.running}
        is_first_update = self.task_counts is None
        outdated_ids = chain(self._changed_ids, self._unverified_ids)
        job_ids = running_ids.union(islice(outdated_ids, None if is_first_update else _MAX_JOBS_PER_UPDATE))
        updated_jobs: deque[JobStatus] = deque(maxlen=_MAX_JOBS_PER_UPDATE + len(running_ids))
        for job in read_jobs(self._client, job_ids):
            self._record_job(job)
            if not (is_first_update and job.final):
                updated_jobs.append(job)
        for job_id in job_ids:
            self._changed_ids.pop(job_id, None)
            self._unverified_ids.pop(job_id, None)
        self.task_counts, self.nodes = dict(self._task_counts), nodes
        self.history.append((time.monotonic(), self._completed_count))
        return list(updated_jobs)

    def _reconcile_job_ids(self) -> None:
        """Schedule a read of the jobs that are not cached, and drop the cached jobs that were purged."""
        job_ids = set(self._client.transport.send(SearchJobs()))
        self._changed_ids |= dict.fromkeys(job_ids - self.jobs.keys())
        for purged_id in self.jobs.keys() - job_ids:
            self._task_counts.subtract(self.jobs.pop(purged_id).counts)
            self._rate_estimators.pop(purged_id, None)
        self._next_listing_time = time.monotonic() + _JOB_LISTING_SECONDS

    def _record_job(self, job: JobStatus) -> None:
        previous = self.jobs.get(job.job)
        previous_counts = previous.counts if previous else {}
        self._task_counts.subtract(previous_counts)
        self._task_counts.update(job.counts)
        if self.task_counts is not None:
            self._completed_count += max(0, count_completed(job.counts) - count_completed(previous_counts))
        if job.started_at and job.started_at > self._started_at and (not previous or previous.pending_since):
            _WAIT_HISTOGRAM.observe((job.started_at - job.submitted_at).total_seconds())
        rate = time_remaining = ""
        if job.state == "running":
            estimator = self._rate_estimators.setdefault(job.job, RateEstimator())
            rate, time_remaining = estimator.estimate(count_final(job.counts), job.total)
        else:
            self._rate_estimators.pop(job.job, None)
        pending_since = None if job.started_at else job.submitted_at
        self.jobs[job.job] = JobSummary(job.state, job.counts, pending_since, rate, time_remaining)
