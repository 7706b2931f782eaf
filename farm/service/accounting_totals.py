"""Sums the usage of attempts by day, node, owner and job. Every report is derived from these sums."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from datetime import date, datetime, time, timedelta
from typing import NamedTuple

from farm.model.limits import GPU_UNITS
from farm.protocol.query import WHOLE_JOB, Filters
from farm.service.selection_reader import StepSelection, prefetch_pages
from farm.store import attempts, tasks
from farm.store.attempts import AttemptEntry, AttemptRecord, ClaimHeader


class UsageKey(NamedTuple):
    """The finest grouping of usage. `day` is in the local time zone, and `job` is 0 for purged jobs."""

    day: date
    node: str
    owner: str
    job: int


@dataclass(slots=True)
class UsageTotals:
    """The sums behind a `Usage`."""

    attempts: int = 0
    succeeded: int = 0
    failed: int = 0
    unmeasured: int = 0
    seconds: float = 0
    slot_seconds: float = 0
    cpu_seconds: float = 0
    gpu_seconds: float = 0
    max_rss_bytes: int = 0
    running: int = 0
    running_slot_seconds: float = 0
    running_gpu_seconds: float = 0
    busy_slot_seconds: float = 0
    """The slot time that lies within the report's period, whenever its attempt started."""

    def add(self, other: UsageTotals) -> None:
        """Add `other` to these totals."""
        for name in _SUMMED_FIELDS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.max_rss_bytes = max(self.max_rss_bytes, other.max_rss_bytes)


_SUMMED_FIELDS = [field.name for field in fields(UsageTotals) if field.name != "max_rss_bytes"]


def get_midnight(day: date) -> float:
    """Return the timestamp at which `day` begins in the local time zone."""
    return datetime.combine(day, time()).timestamp()


def _read_attempts(selection: StepSelection) -> Iterator[AttemptEntry]:
    """Yield the selected attempts. A node filter applies to each attempt, not to the task's latest one."""
    if nodes := selection.filters.nodes:
        filters = replace(selection.filters, nodes=frozenset())
        on_any_node = replace(
            selection,
            filters=filters,
            whole_job=WHOLE_JOB in selection.job_parts and filters == Filters(),
        )
        yield from (entry for entry in _read_attempts(on_any_node) if entry[0].node in nodes)
        return
    if selection.whole_job and selection.job.hooks and selection.step.number == 1:
        yield from tasks.read_hook_entries(selection.connection, selection.job.status.job)
    for page, ordinals in selection.read_pages("own"):
        for ordinal in ordinals if page.entries else ():
            yield from page.entries.get(ordinal, {}).values()


class UsageCollector:
    """Sums the attempts that were claimed from the timestamp `since` up to `until`."""

    def __init__(self, now: float, since: float = 0, until: float = math.inf) -> None:
        self.totals: dict[UsageKey, UsageTotals] = defaultdict(UsageTotals)
        self.first_started_at = now
        self._now, self._since, self._until = now, since, until
        self._day, self._day_start, self._day_end = date.min, 0.0, 0.0

    def add_steps(self, selections: Iterable[StepSelection]) -> None:
        """Add the attempts of `selections`."""
        started = (selection for selection in selections if selection.job.status.started_at)
        recent = (
            selection
            for selection in started
            if not (ended_at := selection.job.status.ended_at) or ended_at.timestamp() >= self._since
        )
        for selection in prefetch_pages(recent, "own"):
            status = selection.job.status
            for header, record in _read_attempts(selection):
                self._add_attempt(header, record, status.owner, status.job)

    def _select_day(self, timestamp: float) -> date:
        # Consecutive attempts are usually of one day, and the conversion is slow.
        if not self._day_start <= timestamp < self._day_end:
            self._day = date.fromtimestamp(timestamp)
            self._day_start, self._day_end = (
                get_midnight(self._day),
                get_midnight(self._day + timedelta(days=1)),
            )
        return self._day

    def _add_attempt(self, header: ClaimHeader, record: AttemptRecord, owner: str, job: int) -> None:
        state, duration = attempts.get_state(record), attempts.get_duration(record)
        is_counted, is_running = self._since <= header.claimed / 1e6 < self._until, state == "running"
        start = (header.claimed + (record.start or 0)) / 1e6
        self.first_started_at = min(self.first_started_at, start)
        totals = self.totals[UsageKey(self._select_day(start), header.node, owner, job)]
        if is_counted:
            totals.attempts += 1
            totals.succeeded += state == "succeeded"
            totals.failed += state == "failed"
            totals.running += is_running
            totals.unmeasured += duration is None
        gpus = header.gpu_share / GPU_UNITS if header.gpu_share else len(header.gpus)
        remaining = self._now - start if is_running else duration or 0
        # An attempt's time is divided among the days on which it ran.
        while remaining > 0:
            seconds = min(remaining, self._day_end - start)
            overlap = min(seconds, self._until - start) - max(0, self._since - start)
            totals.busy_slot_seconds += max(0, overlap) * header.cpus
            if is_counted and duration:
                totals.seconds += seconds
                totals.slot_seconds += seconds * header.cpus
                totals.gpu_seconds += seconds * gpus
                totals.cpu_seconds += (record.cpu or 0) / 1e6 * (seconds / duration)
                totals.max_rss_bytes = max(totals.max_rss_bytes, attempts.get_peak_memory(record) or 0)
            elif is_counted:
                totals.running_slot_seconds += seconds * header.cpus
                totals.running_gpu_seconds += seconds * gpus
            if remaining := remaining - seconds:
                start = self._day_end
                totals = self.totals[UsageKey(self._select_day(start), header.node, owner, job)]
