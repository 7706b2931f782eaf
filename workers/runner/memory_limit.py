"""Track the peak memory of a task's process tree and compare it with the task's limit."""

import resource
import time

from workers.runner import memory

_FIRST_SAMPLE_SECONDS = 0.01
_MARGIN_KIB = 1024
_runner_peak_kib = 0


class MemoryMonitor:
    """Sample a task's memory use from /proc.

    The kernel's `ru_maxrss` cannot report a size below the runner's own, or a sum over processes. The peak of
    a small task that exits before the first sample is therefore unknown.
    """

    def __init__(self, limit: int) -> None:
        self.peak_kib = 0
        self._limit_kib = limit / 1024
        self._interval = _FIRST_SAMPLE_SECONDS
        self.next_sample_at = _FIRST_SAMPLE_SECONDS
        """The time of the next sample, in seconds since the task started."""

    def sample(self, elapsed: float) -> bool:
        """Measure all descendants, and return True if their total exceeds the limit."""
        cpu_start = time.thread_time()
        usage = memory.measure_descendants(proportional=False)
        # Proportional sizes count shared pages once, but are slow to read. They are read twice, since a
        # process that exits during one pass moves its share to processes that are read after it.
        for _ in range(2):
            if usage.may_overcount and (self._exceeds_limit(usage) or usage.resident_kib > self.peak_kib):
                usage = memory.measure_descendants(proportional=True).limit_to(usage)
        self.peak_kib = max(self.peak_kib, usage.resident_kib, usage.largest_peak_kib)
        self._interval = min(self._interval * 4, 0.1 if self._limit_kib else 1)
        self.next_sample_at = elapsed + max(self._interval, 50 * (time.thread_time() - cpu_start))
        return self._exceeds_limit(usage)

    def _exceeds_limit(self, usage: memory.Usage) -> bool:
        return 0 < self._limit_kib < usage.pinned_kib


def filter_inherited_rss(max_rss_kib: int) -> int:
    """Return a child's `max_rss_kib`, or 0 if the value may be the runner's own, which children inherit."""
    global _runner_peak_kib
    if max_rss_kib > _runner_peak_kib:
        _runner_peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + _MARGIN_KIB
    return max_rss_kib if max_rss_kib > _runner_peak_kib else 0
