"""Detect whether a task that reports a wait has stopped using its CPUs."""

from workers import processes
from workers.runner import cpu_activity

_SAMPLE_INTERVAL = 0.2
# A waiting client polls the store and copies output, which takes a small share of one CPU.
_MAX_IDLE_CPU_FRACTION = 0.2


class IdleDetector:
    """Sample the CPU time of this process's descendants."""

    def __init__(self) -> None:
        self.due_at = 0.0
        self._idle = False
        self._previous: tuple[float, float] | None = None

    def is_idle(self, now: float) -> bool:
        """Return True if the last interval used almost no CPU time. Takes a sample if `now` >= `due_at`."""
        if now >= self.due_at:
            pids = processes.list_descendants()
            cpu_seconds = sum(map(cpu_activity.read_cpu_seconds, pids))
            if self._previous:
                sampled_at, previous_seconds = self._previous
                fraction = abs(cpu_seconds - previous_seconds) / (now - sampled_at)
                # On an overloaded machine a busy process gets little CPU time, but stays runnable.
                self._idle = fraction <= _MAX_IDLE_CPU_FRACTION and not any(
                    map(cpu_activity.is_runnable, pids)
                )
            self._previous, self.due_at = (now, cpu_seconds), now + _SAMPLE_INTERVAL
        return self._idle
