"""Read the CPU time and scheduler state of a task's processes.

Only tasks that wait for other tasks or leave processes behind need this, so psutil is imported on first use.
"""

from contextlib import suppress

lazy import psutil

from workers import processes


def read_cpu_seconds(pid: int) -> float:
    """Return the CPU time of a process and of the children that it has reaped, or 0 if it is gone."""
    with suppress(psutil.Error):
        times = psutil.Process(pid).cpu_times()
        return times.user + times.system + times.children_user + times.children_system
    return 0


def is_runnable(pid: int, *, or_in_disk_wait: bool = False) -> bool:
    """Return True if a thread of `pid` is running or waiting for a CPU, or optionally for disk I/O."""
    for thread in processes.list_threads(pid):
        with suppress(psutil.Error):
            status = psutil.Process(thread).status()
            if status == psutil.STATUS_RUNNING or (or_in_disk_wait and status == psutil.STATUS_DISK_SLEEP):
                return True
    return False
