"""Decide whether the descendants that outlive a command are working or idle."""

import os
import select
import stat
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from workers import processes
from workers.runner import cpu_activity

_SAMPLE_SECONDS = 0.1
_WINDOW_SECONDS = 1.0
# The last stage of a pipeline may sleep or wait for the network after it has read all its input.
_CONSUMER_IDLE_SECONDS = 10.0
# The timers of an idle server use some CPU time and read a few small files. These rates per second are work.
_MIN_CPU_FRACTION = 0.05
_MIN_READ_BYTES = 1 << 16
_MAX_NAMES = 3


class _Counters(NamedTuple):
    """The totals of a process. All but `read_bytes` include the children that it has reaped."""

    cpu_seconds: float = 0
    read_bytes: float = 0
    written_bytes: float = 0


def _read_io_totals(pid: int, name: str) -> tuple[int, int]:
    """Return `rchar` and `wchar` from an `io` file, or zeros if it cannot be read."""
    words = processes.read_proc_file(pid, name).split()
    return (int(words[1]), int(words[3])) if words else (0, 0)


def _read_counters(pid: int) -> _Counters:
    # Every program reads libraries as it starts, so the reads of short-lived children are no sign of work.
    read_bytes = sum(_read_io_totals(pid, f"task/{thread}/io")[0] for thread in processes.list_threads(pid))
    written_bytes = _read_io_totals(pid, "io")[1]
    return _Counters(cpu_activity.read_cpu_seconds(pid), read_bytes, written_bytes)


def _poll_pipe(path: str) -> int:
    """Return the poll events of the read end of a pipe, without consuming its data."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        return dict(poller.poll(0)).get(descriptor, 0)
    finally:
        os.close(descriptor)


def _poll_input_pipes(pid: int) -> dict[int, int]:
    """Map each descriptor from which a process can read a pipe to its poll events.

    A pipe of which it also has the write end, such as a self-pipe or make's jobserver, is not input.
    """
    readers, written = {}, set()
    for path, target in processes.list_descriptors(processes.find_live_thread(pid) or pid):
        with suppress(OSError):
            if stat.S_ISFIFO(os.stat(path).st_mode):
                # The permission bits of the link are the descriptor's access mode.
                if os.lstat(path).st_mode & stat.S_IWUSR:
                    written.add(target)
                else:
                    readers[path] = target
    events = {}
    for path, target in readers.items():
        if target not in written:
            with suppress(OSError):
                events[int(os.path.basename(path))] = _poll_pipe(path)
    return events


def _describe_processes(pids: list[int]) -> str:
    names = Counter(
        processes.read_proc_file(pid, "comm").decode(errors="replace").strip() or f"pid {pid}"
        for pid in pids
        # Zombies are left out. With hidepid, a live non-dumpable process has no readable file.
        if processes.find_live_thread(pid) or not processes.read_stat(pid)
    )
    if not names:
        return ""
    count, listed = names.total(), [*list(names)[:_MAX_NAMES], *["..."] * (len(names) > _MAX_NAMES)]
    noun = "process" if count == 1 else "processes"
    return f"terminated {count} idle {noun} that its command left running ({', '.join(listed)})"


class LeftoverMonitor:
    """Samples all descendants, and classifies each window of one second as work or as idle time."""

    def __init__(self, now: float) -> None:
        self.has_seen_work = False
        self.next_sample_at = now + _SAMPLE_SECONDS
        self._last_work_at = now
        self._counters = {pid: _read_counters(pid) for pid in processes.list_descendants()}
        self._start_window(now)

    def _start_window(self, now: float) -> None:
        self._window_start, self._increase = now, _Counters()
        self._sample_count = self._runnable_count = 0

    def _sample_counters(self, pids: list[int]) -> None:
        previous, self._counters = self._counters, {pid: _read_counters(pid) for pid in pids}
        for pid, counters in self._counters.items():
            baseline = previous.get(pid, _Counters(read_bytes=counters.read_bytes))
            columns = zip(self._increase, counters, baseline, strict=True)
            self._increase = _Counters(*(total + max(0, new - old) for total, new, old in columns))
        self._sample_count += 1
        self._runnable_count += any(cpu_activity.is_runnable(pid, or_in_disk_wait=True) for pid in pids)

    def _has_progressed(self, seconds: float) -> bool:
        increase = self._increase
        return (
            increase.written_bytes > 0
            or increase.read_bytes >= _MIN_READ_BYTES * seconds
            or increase.cpu_seconds >= _MIN_CPU_FRACTION * seconds
            # A process that is starved of CPU time or stalled on a file system advances no counter.
            or 2 * self._runnable_count > self._sample_count
        )

    def detect_idle(self, now: float) -> str | None:
        """Take a sample. If all descendants have proved idle, return a message that names them."""
        pids, seconds = processes.list_descendants(), now - self._window_start
        # Pipes are polled first, so that data that is consumed in between shows in the counters.
        pipes = list(map(_poll_input_pipes, pids)) if seconds >= _WINDOW_SECONDS else None
        self._sample_counters(pids)
        self.next_sample_at = now + _SAMPLE_SECONDS
        if pipes is None:
            return None
        has_unread_input = any(
            events & select.POLLIN for pipe_events in pipes for events in pipe_events.values()
        )
        if has_unread_input or self._has_progressed(seconds):
            self._last_work_at = now
        else:
            has_consumer = any(pipe_events.get(0, 0) & select.POLLHUP for pipe_events in pipes)
            if not has_consumer or now - self._last_work_at >= _CONSUMER_IDLE_SECONDS:
                return _describe_processes(pids)
        self.has_seen_work = True
        self._start_window(now)
        return None
