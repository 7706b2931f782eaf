"""`Selection`: a set of tasks, with the methods that read and change them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Unpack, overload

from farm.client.arguments import Where, Words, parse_filters, parse_past_time
from farm.client.transport import Transport
from farm.model.job.parent import get_parent_task
from farm.model.records import Change, Event, JobStatus, Output, Progress, Task, Usage
from farm.protocol.jobs import GetProgress, ListJobs, ListTasks
from farm.protocol.query import TaskQuery
lazy from farm.client.grouped_results import GroupedResults
lazy from farm.client.listener import Callback, Listener
lazy from farm.client.output import read_output
lazy from farm.client.progress import ProgressLine
lazy from farm.client.results import Results
lazy from farm.client.steps import SelectedStep, read_steps
lazy from farm.model.job.option_parsers import parse_signal
lazy from farm.model.job.options import SubmitOptions, parse_options
lazy from farm.model.job.resubmission import override_spec
lazy from farm.model.job.scheduling import apply_alterations, format_option_value
lazy from farm.model.job.spec import JobSpec
lazy from farm.protocol.changes import Action, ChangeTasks
lazy from farm.protocol.nesting import ReportWait
lazy from farm.protocol.output import ReadOutput
lazy from farm.protocol.reports import (
    ExplainTasks,
    FailureGroup,
    Forecast,
    GetUsage,
    ListFailures,
    ListForecasts,
)
lazy from farm.protocol.resubmission import GetJobSpec
lazy from farm.protocol.selection import CheckParameters
lazy from farm.protocol.waiting import WaitForTasks, WatchEvents

_WAIT_REPORT_SECONDS = 1.0
_LISTENER_STOP_SECONDS = 0.2


class Selection:
    """Tasks of one or more jobs. The set of jobs is fixed, and each call reads the tasks' current state.

    `new_jobs_of` names a user whose later jobs are included when events are followed.
    """

    _completion_position: str | None = None

    def __init__(self, transport: Transport, query: TaskQuery, new_jobs_of: str | None = None) -> None:
        self.transport, self.query, self._new_jobs_of = transport, query, new_jobs_of
        self._next_wait_report = 0.0

    def __repr__(self) -> str:
        return f"<farm.Selection of {len(self.query.job_parts)} jobs>"

    @property
    def job_ids(self) -> list[int]:
        """The ids of the selected jobs, in ascending order."""
        return list(self.query.job_parts)

    @property
    def is_whole_jobs(self) -> bool:
        """True if every task of each job is selected."""
        return self.query.is_whole_jobs

    @property
    def states(self) -> frozenset[str]:
        """The states of the state filter, or an empty set if there is none."""
        return self.query.filters.states

    def filter(
        self, where: Where = (), state: Words = (), reason: Words = (), ran_on: Words = (), cause: Words = ()
    ) -> Selection:
        """Return the subset with these parameters, states, reasons, nodes and causes. It may be empty."""
        filters = self.query.filters & parse_filters(where, state, reason, ran_on, cause)
        return Selection(self.transport, TaskQuery(self.query.job_parts, filters))

    def check_parameters(self) -> None:
        """Raise NotFoundError if `where` names a parameter that no selected step has."""
        self.transport.send(CheckParameters(self.query))

    def report_wait(self) -> None:
        """Inside a task, report that the task is polling, so that its child jobs may use its slot."""
        if (parent := get_parent_task()) and (now := time.monotonic()) >= self._next_wait_report:
            self.transport.send(ReportWait(parent))
            self._next_wait_report = now + _WAIT_REPORT_SECONDS

    def _poll_query(self) -> TaskQuery:
        """Return the query for a read. A task that reads job states, as with `squeue`, counts as waiting."""
        self.report_wait()
        return self.query

    def read_step_details(self) -> Iterator[SelectedStep]:
        """Yield the job, status and definition of each selected step."""
        return read_steps(self.transport, self._poll_query())

    def jobs(self) -> Iterator[JobStatus]:
        """Yield the jobs that have a selected task or are themselves in a selected state."""
        return self.transport.stream(ListJobs(self._poll_query()))

    def tasks(self, *, with_attempts: bool = True) -> Iterator[Task]:
        """Yield the tasks, reading them lazily. It is faster without their `attempts`."""
        return self.transport.stream(ListTasks(self._poll_query(), with_attempts))

    @overload
    def results(self, sort: Words = (), filter: Words = (), limit: int | None = None) -> Results: ...

    @overload
    def results(
        self, sort: Words = (), filter: Words = (), limit: int | None = None, *, group_by: Words
    ) -> GroupedResults: ...

    def results(
        self, sort: Words = (), filter: Words = (), limit: int | None = None, *, group_by: Words | None = None
    ) -> Results | GroupedResults:
        """Return a flat dict for each task: its parameters, its outcome and what it wrote to FARM_RESULT.

        `sort` names columns, as in `"-accuracy"`, and `filter` has conditions, as in `"loss<0.5"`. With
        `group_by`, there is a dict of statistics for each value of those columns instead.
        """
        if group_by is not None:
            return GroupedResults(self.transport, self._poll_query(), group_by, sort, filter, limit)
        return Results(self.transport, self._poll_query(), sort, filter, limit)

    def failures(self) -> list[FailureGroup]:
        """Return the failed tasks, grouped by step and cause, with the largest group first."""
        return self.transport.send(ListFailures(self._poll_query()))

    def forecasts(self) -> list[Forecast]:
        """Return the estimated time and memory of each step whose canaries have succeeded."""
        return self.transport.send(ListForecasts(self._poll_query()))

    def progress(self) -> Progress:
        """Return the task counts by state, and whether the tasks have ended and succeeded."""
        return self.transport.send(GetProgress(self._poll_query()))

    def wait(
        self,
        timeout: float | None = None,
        on_progress: Callable[[Progress], object] | None = None,
        *,
        progress: bool = False,
    ) -> Progress:
        """Wait until every task is final and, for whole jobs, their nodes are released, or a canary fails.

        The wait continues across a restart of the store, and raises WaitTimeoutError after `timeout`
        seconds. With `progress` it draws a bar on stderr, if that is a terminal or a notebook.
        """
        if not progress:
            return self._wait_for_tasks(timeout, [on_progress] if on_progress else [])
        with ProgressLine() as line:
            return self._wait_for_tasks(timeout, [line.draw, on_progress] if on_progress else [line.draw])

    def _wait_for_tasks(
        self, timeout: float | None, callbacks: Sequence[Callable[[Progress], object]]
    ) -> Progress:
        request = WaitForTasks(
            self.query, timeout, bool(callbacks), self._completion_position, get_parent_task()
        )
        with closing(self.transport.stream(request)) as updates:
            for progress in filter(None, updates):
                for callback in callbacks:
                    callback(progress)
        return progress

    def output(
        self, streams: Sequence[str] = ("stdout",), attempt: int | None = None, follow: bool = False
    ) -> Iterator[Output]:
        """Yield the tasks' output, one task after another, by default from their latest attempts.

        With `follow`, continue until all tasks are final. Tasks then appear as they end, and a slow task's
        output appears as it is written. If some output is unavailable, MissingOutputError is raised last.
        """
        request = ReadOutput(self._poll_query(), tuple(streams), attempt, follow, get_parent_task())
        return read_output(self.transport.stream(request))

    def events(self, follow: bool = False) -> Iterator[Event]:
        """Yield the current state of each task and job and, with `follow`, each change until all are final.

        A job's final event follows those of its tasks. A reader that falls far behind skips intermediate
        states but never a final one. A selection made without selectors also includes new jobs.
        """
        request = WatchEvents(self.query, follow, self._new_jobs_of, parent=get_parent_task())
        return (event for event in self.transport.stream(request) if event)

    def listen(self, on_task: Callback | None = None, on_job: Callback | None = None) -> Listener:
        """Pass each event of `events(follow=True)` to a callback, in order, from a background thread."""
        request = WatchEvents(self.query, True, self._new_jobs_of, _LISTENER_STOP_SECONDS, get_parent_task())
        return Listener(self.transport.stream(request), on_task, on_job)

    def why(self) -> list[str]:
        """Return lines that explain why the tasks are pending or why they failed, and the remedy."""
        return self.transport.send(ExplainTasks(self.query))

    def usage(
        self, by: str = "owner", since: object = None, until: object = None, *, purged_user: str | None = None
    ) -> list[Usage]:
        """Return the attempts' resource usage, grouped by one or more keys, as in `"owner,month"`.

        The keys are `owner`, `job`, `node`, `group`, `month`, `week` and `day`. The usage of purged jobs is
        added for the owner `purged_user`, or for everybody if that is `"all"`.
        `since` and `until` apply to an attempt's start. Each is a time, or an age such as `"7d"`.
        """
        start = parse_past_time("--since", since)
        return self.transport.send(
            GetUsage(self.query, by, start, parse_past_time("--until", until, start), purged_user)
        )

    def cancel(self, wait: bool = True, dry_run: bool = False, *, filter: Words = ()) -> Change:
        """Cancel the tasks atomically. None of them starts after this returns.

        With `wait`, their processes have exited too. Raises UnconfirmedError if a silent node has some.
        `filter` selects tasks as in `results`, also by the results that running tasks have written so far.
        """
        if conditions := [filter] if isinstance(filter, str) else list(filter):
            self.results(filter=conditions)  # Raises if a column does not exist.
        return self.transport.send(
            ChangeTasks(self.query, "cancel", dry_run, wait_for_exit=wait, conditions=tuple(conditions))
        )

    def hold(self, dry_run: bool = False) -> Change:
        """Prevent the tasks from starting. Running tasks continue."""
        return self.transport.send(ChangeTasks(self.query, "hold", dry_run))

    def release(self, dry_run: bool = False) -> Change:
        """Release held tasks."""
        return self.transport.send(ChangeTasks(self.query, "release", dry_run))

    def requeue(self) -> Change:
        """Terminate the running tasks as `cancel` does, and queue them again regardless of how they exit."""
        return self.transport.send(ChangeTasks(self.query, "requeue"))

    def signal(self, signal: int | str, only: str | None = None) -> Change:
        """Signal the running tasks' processes: all, those named `only`, or with `"command"` the first."""
        return self.transport.send(
            ChangeTasks(self.query, "signal", signal=parse_signal(signal), process_name=only)
        )

    def retry(self, dry_run: bool = False, **options: Unpack[SubmitOptions]) -> Change:
        """Run the failed tasks again, and then the tasks that were skipped because of them.

        Select `state="succeeded"` to repeat successful tasks. `options` apply to their steps from now on.
        """
        return self._change_options("retry", dry_run, options)

    def alter(self, dry_run: bool = False, **options: Unpack[SubmitOptions]) -> Change:
        """Change the resources, placement or priority of the steps' tasks that have not started."""
        return self._change_options("alter", dry_run, options)

    def build_spec(self, **options: Unpack[SubmitOptions]) -> JobSpec:
        """Return a specification that runs the tasks again as a new job, with `options` changed."""
        return override_spec(self.transport.send(GetJobSpec(self.query)), options)

    def _change_options(self, action: Action, dry_run: bool, options: SubmitOptions) -> Change:
        # Parsing here turns Python values into encodable ones, and reads `begin` in the user's time zone.
        begin, _ = parse_options(options).get("begin", (None, None))
        values = {
            name: format_option_value(name, value) for name, value in apply_alterations({}, **options).items()
        }
        return self.transport.send(ChangeTasks(self.query, action, dry_run, options=values, begin=begin))
