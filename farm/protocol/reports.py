"""Requests that summarize tasks: failures, forecasts, explanations and resource usage."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from farm.model.records import Task, Usage
from farm.model.units import format_duration, format_size
from farm.protocol.base import Request
from farm.protocol.query import TaskQuery
lazy from farm.display.text import describe_failure, escape_control_characters, format_count, format_pairs


@dataclass(frozen=True, slots=True)
class FailureGroup:
    """The tasks of one step that failed with the same cause."""

    job: int
    step: str
    count: int
    reason: str
    how: str
    """The reason with its detail: `exit 3`, `signal KILL`, `memory`."""
    message: str | None
    """The tasks' last error line, with `*` where it differs between them."""
    params: dict[str, str]
    """The parameter values that all of the tasks share, except those that are constant in the step."""
    node: str | None
    """The node that all of the tasks ran on, if the farm has other nodes."""
    cause: str
    """The value of `--cause` that selects the tasks."""
    retry: str
    """The command that retries exactly these tasks. It is empty for Python calls."""
    examples: tuple[Task, ...] = field(repr=False)
    """The first few tasks."""
    selector: str = field(default="", repr=False)
    """The selector of the step."""

    @property
    def common(self) -> str:
        """A description of `params` and `node`, or an empty string."""
        values = " ".join(f"{name}={value}" for name, value in self.params.items())
        subject = "both" if self.count == 2 else f"all {self.count:,}"
        facts = [f"have {values}"] * bool(values) + [f"ran on {self.node}"] * bool(self.node)
        return f"{subject} {' and '.join(facts)}" if facts else ""


@dataclass(frozen=True, slots=True)
class Forecast:
    """An estimate from a step's successful canaries, assuming that no other job uses the nodes."""

    job: int
    step: str
    canaries: int
    task_seconds: float
    """The mean run time of the canaries."""
    max_rss_bytes: int | None
    """The highest peak memory of the canaries."""
    tasks: int
    """The number of tasks that waited for the canaries."""
    left: int
    """The number of tasks that are not final."""
    at_once: int
    """The number of tasks that can run concurrently."""
    selector: str = field(default="", repr=False)
    """The selector of the step."""

    def seconds_for(self, tasks: int) -> float | None:
        """Return the estimated duration of `tasks` tasks, or None if no node can run them."""
        return math.ceil(tasks / self.at_once) * self.task_seconds if self.at_once else None

    def __str__(self) -> str:
        seconds = self.seconds_for(self.tasks)
        span = f"{format_duration(self.tasks * self.task_seconds)} of run time"
        if seconds is not None:
            span = f"{format_duration(seconds)}, {min(self.at_once, self.tasks):,} at a time"
        memory = f"peak memory {format_size(self.max_rss_bytes)} a task" if self.max_rss_bytes else ""
        return (
            f"{self.canaries:,} {'canary' if self.canaries == 1 else 'canaries'} succeeded, in"
            f" {format_duration(self.task_seconds)} on average; forecast for the other {self.tasks:,}:"
            f" about {span}; {memory or 'peak memory unknown, as they were too brief to measure'}"
        )


@dataclass(frozen=True, slots=True)
class ListFailures(Request[list[FailureGroup]]):
    """Group the failed tasks by step and cause, in descending order of size."""

    query: TaskQuery


@dataclass(frozen=True, slots=True)
class ListForecasts(Request[list[Forecast]]):
    """Return a forecast for each step whose canaries have succeeded."""

    query: TaskQuery


@dataclass(frozen=True, slots=True)
class ListCanarySteps(Request[list[tuple[int, str]]]):
    """Return the job id and name of each step that has canaries, in the jobs that have not ended."""

    query: TaskQuery


@dataclass(frozen=True, slots=True)
class ListLeftovers(Request[list[tuple[Task, int]]]):
    """Find the tasks that succeeded but left processes to terminate: each step's first, and their count."""

    query: TaskQuery


@dataclass(frozen=True, slots=True)
class ExplainTasks(Request[list[str]]):
    """Return lines that explain why the tasks are pending or why they failed."""

    query: TaskQuery


@dataclass(frozen=True, slots=True)
class GetUsage(Request[list[Usage]]):
    """Sum the attempts claimed from `since` up to `until`, grouped by the comma-separated keys in `by`."""

    query: TaskQuery
    by: str = "owner"
    since: datetime | None = None
    until: datetime | None = None
    purged_user: str | None = None
    """The owner whose purged jobs are added, or `all`."""


def format_failure_groups(groups: Sequence[FailureGroup], limit: int) -> Iterator[str]:
    """Yield a few lines for each of the first `limit` groups, and one for the remainder."""
    for group in groups[:limit]:
        first = group.examples[0]
        outcome = describe_failure(group.reason, group.how)
        message = f": {group.message}" if group.message else ""
        params = f" ({format_pairs(first.params)})" if first.params else ""
        lines = [
            f"{format_count(group.count, 'task')} of job {group.selector} {outcome}{message}",
            f"  {group.common}" if group.common else "",
            f"  {'such as ' * (group.count > 1)}{first.selector}{params} on {first.node}",
            f"  {group.retry}" if group.retry else "",
        ]
        yield from map(escape_control_characters, filter(None, lines))
    if omitted := groups[limit:]:
        tasks, others = (
            format_count(sum(group.count for group in omitted), "task"),
            format_count(len(omitted), "other group"),
        )
        yield f"and {tasks} in {others}; `farm failures {omitted[0].job} --csv` lists all"
