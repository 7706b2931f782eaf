"""Measure the CPU time of this process's descendants through /proc."""

import os

from workers import processes

_TIME_FIELDS = slice(11, 15)
"""utime, stime, cutime and cstime, among the fields of /proc/PID/stat that follow the name."""


def measure_cpu_seconds() -> float:
    """Return the CPU time of all descendants, including that of the children that they have waited for."""
    stats = filter(None, map(processes.read_stat, processes.list_descendants()))
    return sum(int(ticks) for fields in stats for ticks in fields[_TIME_FIELDS]) / os.sysconf("SC_CLK_TCK")
