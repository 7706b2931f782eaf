"""The keys of a step's `notes`, which store submission details for listings and later changes.

| Key | Value |
|---|---|
| `queue` | The queue names, separated by commas |
| `queue_hosts` | The hosts given as `QUEUE@HOST`. A change of queue removes this restriction. |
| `group of SOURCE` | The group clause that the queue or a resource added, or "" for none |
| `mem`, `mem_per_cpu` | The requested memory in bytes |
| `stdin`, `stdout`, `stderr` | A path that contains one of PATH_MARKERS, which the prologue opens |
"""

from collections.abc import Mapping

GROUP_NOTE = "group of "
QUEUE_GROUP = GROUP_NOTE + "queue"
MEMORY_NOTES = ("mem", "mem_per_cpu")
PATH_MARKERS = {"node": "%N", "restart_count": "%r", "last_digit": "%b"}
"""The text that represents, in a stored path, each variable for which the model has no placeholder."""


def compute_memory(amounts: Mapping[str, int], cpus: int) -> int:
    """Return the larger of the per-task memory request and the per-CPU request multiplied by `cpus`."""
    return max(amounts.get("mem", 0), amounts.get("mem_per_cpu", 0) * cpus)
