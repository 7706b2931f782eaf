"""Sample a running task's CPU time, peak memory and latest result, for its lease renewals."""

from farm.store.claims import TaskProgress
from workers.runner.cpu_time import measure_cpu_seconds
lazy from farm.model.result_values import ERROR_COLUMN, parse_result

_USAGE_GROWTH = 1.5
"""Unless the result changes, usage is reported when the elapsed time has grown by this factor."""


class ProgressSampler:
    """The progress of one attempt. Each report is a write to the store, so reports become less frequent."""

    def __init__(self, started: float) -> None:
        self._started = self._next_report_at = started
        self._result: bytes | None = None

    def sample(
        self, now: float, reaped_cpu_seconds: float, peak_kib: int, result: bytes | None
    ) -> tuple[TaskProgress, bool]:
        """Return the current progress, and whether it should be reported before the next regular renewal."""
        is_due = now >= self._next_report_at
        # The task may be rewriting the file, so the last well-formed result stands until there is another.
        if result and result != self._result and ERROR_COLUMN not in parse_result(result):
            self._result, is_due = result, True
        if is_due:
            self._next_report_at = self._started + (now - self._started) * _USAGE_GROWTH
        cpu = int((reaped_cpu_seconds + measure_cpu_seconds()) * 1e6)
        return TaskProgress(cpu, peak_kib, self._result), is_due
