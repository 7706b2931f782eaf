"""Handlers of `farm.protocol.waiting`.

A wait relies only on the state of the tasks. The stream of job completions merely tells it when to poll.
"""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from datetime import datetime

from farm.errors import NotFoundError, UnreachableError, WaitTimeoutError
from farm.model.records import Event, Progress
from farm.protocol.query import TaskQuery
from farm.protocol.waiting import WaitForTasks, WatchEvents
from farm.service.dispatch import Access, Principal, handles
from farm.service.progress import get_job_progress, sum_progress
from farm.service.selection_reader import StepSelection, read_selected_jobs
from farm.store import jobs
from farm.store.connection import StoreConnection, disable_retries
from farm.store.nesting import WaitReporter
lazy from farm.service.watcher import Watcher, expand_transitions

_FAST_POLL_SECONDS = 0.2
_SLOW_POLL_SECONDS = 2.0
_INITIAL_DELAY_SECONDS = 0.02
_RECONNECT_SECONDS = 0.1


class _ProgressTracker:
    """The progress of each job of a query."""

    def __init__(self, connection: StoreConnection, query: TaskQuery) -> None:
        self._connection, self._query = connection, query
        self._initial_selections: dict[int, list[StepSelection]] = {}
        self._submission_times: dict[int, datetime] = {}
        self.progress_by_job: dict[int, Progress] = {}
        self.unfinished_ids = set(query.job_parts)
        self.has_partial_jobs = False
        self.completion_position = ""
        """The position in the stream of job completions. It is empty until the first poll."""

    def poll_jobs(self, job_ids: Iterable[int]) -> None:
        unread = {job_id: self._query.job_parts[job_id] for job_id in job_ids}
        for job, selections in read_selected_jobs(self._connection, unread, self._query.filters):
            job_id = job.status.job
            if self._submission_times.setdefault(job_id, job.status.submitted_at) != job.status.submitted_at:
                continue  # The store was rolled back, and another job has this id.
            del unread[job_id]
            self.completion_position = self.completion_position or job.completion_position
            if self._query.filters.depend_on_state:
                # Wait for the tasks that matched at the first poll, not until no task matches.
                if job_id not in self._initial_selections:
                    self._initial_selections[job_id] = [
                        selection.with_ordinals(selection.read_ordinals()) for selection in selections
                    ]
                selections = self._initial_selections[job_id]
            self.has_partial_jobs |= not all(selection.whole_job for selection in selections)
            self.progress_by_job[job_id] = get_job_progress(job, selections)
            if self.progress_by_job[job_id].ended:
                self.unfinished_ids.discard(job_id)
        if unread:
            raise NotFoundError(
                f"job {next(iter(unread))} is no longer in the store, so its outcome is unknown"
            )

    def wait_for_completions(self, timeout: float) -> None:
        self.completion_position, ended_ids = jobs.wait_for_completion(
            self._connection, self.completion_position, timeout
        )
        self.poll_jobs(ended_ids & self.unfinished_ids)


@handles(WaitForTasks, Access.ANYONE)
def wait_for_tasks(
    connection: StoreConnection, principal: Principal, request: WaitForTasks
) -> Iterator[Progress | None]:
    timeout = request.timeout
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    tracker, reporter = _ProgressTracker(connection, request.query), WaitReporter(connection, request.parent)
    poll_interval = _FAST_POLL_SECONDS if request.report_progress else _SLOW_POLL_SECONDS
    next_poll, partial_interval = 0.0, 0.005
    if request.completion_position and timeout != 0:
        # Polling a job that was just submitted would show nothing and would delay its first claim.
        jobs.wait_for_completion(
            connection, request.completion_position, min(_INITIAL_DELAY_SECONDS, timeout or math.inf)
        )
    while True:
        now, has_polled = time.monotonic(), False
        try:
            # After the first poll this loop retries, so that an outage cannot overrun the deadline.
            with disable_retries() if tracker.completion_position else nullcontext():
                if now >= next_poll:
                    tracker.poll_jobs(sorted(tracker.unfinished_ids))
                    # The completion stream has no entry for part of a job, so parts are polled more often.
                    partial_interval = min(partial_interval * 1.5, _FAST_POLL_SECONDS)
                    interval = partial_interval if tracker.has_partial_jobs else poll_interval
                    # Polling takes at most a tenth of the time.
                    next_poll, has_polled = now + max(interval, 10 * (time.monotonic() - now)), True
                elif now < deadline:
                    tracker.wait_for_completions(min(next_poll, deadline, now + _SLOW_POLL_SECONDS) - now)
        except UnreachableError:
            if not tracker.completion_position:
                raise
            next_poll = 0
            time.sleep(_RECONNECT_SECONDS)
        if not tracker.unfinished_ids:
            yield sum_progress(tracker.progress_by_job.values())
            return
        yield (
            sum_progress(tracker.progress_by_job.values()) if has_polled and request.report_progress else None
        )
        reporter.report_wait(tracker.unfinished_ids)
        if now >= deadline:
            raise WaitTimeoutError(f"not finished after {timeout:g} s; the tasks continue")


@handles(WatchEvents, Access.ANYONE)
def watch_events(
    connection: StoreConnection, principal: Principal, request: WatchEvents
) -> Iterator[Event | None]:
    new_jobs_of = request.new_jobs_of if request.follow else None
    watcher = Watcher(connection, request.query, request.parent, new_jobs_of)
    yield from expand_transitions(watcher.read_snapshot())
    while request.follow and not watcher.is_done:
        yield None
        yield from expand_transitions(watcher.read_changes(request.idle_seconds))
