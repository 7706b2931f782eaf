"""Hard limits through cgroup v2. A node has one cgroup, with a child for the current task of each runner.

A node writes only to the cgroups that it has created and to one that was delegated to it, and moves only
itself and its tasks.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path

from farm.capacity import CGROUPS, MEMBERSHIP
from workers import processes

_CONTROLLERS = ("cpu", "memory", "pids")
_NODE_LEAF = "node"
_WEIGHT_PER_CPU, _MAX_WEIGHT = 10, 10_000
_PIDS_PER_CPU = 4096


def _read_words(path: Path) -> list[str]:
    return path.read_text().split()


def _is_delegated(cgroup: Path) -> bool:
    """Return True if `cgroup` is this user's own, has systemd's mark, or is the root of a container."""
    if os.geteuid():
        return cgroup.stat().st_uid == os.geteuid()
    for attribute in ("user.delegate", "trusted.delegate"):
        with suppress(OSError):
            return os.getxattr(cgroup, attribute) == b"1"
    # Only the root of the whole hierarchy lacks this file.
    return cgroup == CGROUPS and (cgroup / "cgroup.type").exists()


def _enable_controllers(cgroup: Path) -> None:
    available = _read_words(cgroup / "cgroup.controllers")
    (cgroup / "cgroup.subtree_control").write_text(
        " ".join(f"+{name}" for name in _CONTROLLERS if name in available)
    )


def _find_parent(own: Path) -> Path | None:
    """Return the cgroup under which the node may create its own, with the memory controller enabled."""
    if own.name == _NODE_LEAF and _is_delegated(own.parent):
        _enable_controllers(own.parent)
        return own.parent
    if _is_delegated(own) and _read_words(own / "cgroup.procs") == [str(os.getpid())]:
        # A cgroup that has processes cannot enable controllers for its children.
        (own / _NODE_LEAF).mkdir(exist_ok=True)
        (own / _NODE_LEAF / "cgroup.procs").write_text("0")
        _enable_controllers(own)
        return own
    if os.geteuid():
        return None
    for cgroup in (own, *own.parents[: len(own.parts) - len(CGROUPS.parts)]):
        if "memory" in _read_words(cgroup / "cgroup.subtree_control"):
            return cgroup
        # Tasks must not leave a cgroup that limits the node, such as another scheduler's allocation.
        for name in ("memory.max", "cpu.max", "cpuset.cpus"):
            if (cgroup / name).exists() and _read_words(cgroup / name)[:1] not in ([], ["max"]):
                return None
    return None


def create_node_cgroup(name: str) -> Path | None:
    """Create the cgroup `name` for this node's tasks. Return None if the node cannot enforce limits so."""
    with suppress(OSError, StopIteration):
        path = next(line[4:] for line in MEMBERSHIP.read_text().splitlines() if line.startswith("0::/"))
        own = CGROUPS / path
        if "memory" in _read_words(CGROUPS / "cgroup.controllers") and (parent := _find_parent(own)):
            if "memory" not in _read_words(parent / "cgroup.subtree_control"):
                return None
            (parent / name).mkdir(exist_ok=True)
            _enable_controllers(parent / name)
            return parent / name
    return None


def remove_cgroup(path: Path | None) -> None:
    """Delete the cgroup `path`, unless it still has processes or children."""
    if path:
        with suppress(OSError):
            path.rmdir()


class TaskCgroup:
    """The cgroup of the task that this runner is running.

    A failed write is ignored, since a kernel may lack a controller and the watchdog also samples and signals.
    """

    def __init__(self, path: Path, cpu_count: int, memory_limit: int) -> None:
        """Create the cgroup `path` and move the task into it, unless it has a reused interpreter."""
        self._path = path
        try:
            # A new cgroup is not charged for the files that the previous task left in memory.
            path.rmdir()
        except OSError as error:
            if error.errno == errno.EBUSY:
                self._initial_oom_count = self._read_oom_count()
                return
        self._initial_oom_count = 0
        with suppress(OSError):
            path.mkdir()
        self._write_setting("cpu.weight", min(_WEIGHT_PER_CPU * max(1, cpu_count), _MAX_WEIGHT))
        self._write_setting("pids.max", _PIDS_PER_CPU * max(1, cpu_count))
        if memory_limit:
            self._write_setting("memory.max", memory_limit)
            self._write_setting("memory.swap.max", 0)
            self._write_setting("memory.oom.group", 1)
        # Parents move first, so the children that they fork later start in the cgroup.
        moved: set[int] = set()
        while pids := [pid for pid in processes.list_descendants() if pid not in moved]:
            for pid in pids:
                self._write_setting("cgroup.procs", pid)
            moved.update(pids)
            if not self._has_unmoved_descendant():
                break

    def _has_unmoved_descendant(self) -> bool:
        """Return True if a process that was forked during the move is still outside the cgroup."""
        suffix = f"/{self._path.name}\n".encode()
        memberships = (processes.read_proc_file(pid, "cgroup") for pid in processes.list_descendants())
        return any(membership and not membership.endswith(suffix) for membership in memberships)

    def _write_setting(self, name: str, value: int) -> None:
        with suppress(OSError):
            (self._path / name).write_text(str(value))

    def _read_oom_count(self) -> int:
        with suppress(OSError):
            words = _read_words(self._path / "memory.events")
            return min(int(words[words.index(name) + 1]) for name in ("oom", "oom_kill"))
        return 0

    def has_exceeded_memory(self) -> bool:
        """Return True if the kernel has killed the task at its memory limit."""
        return self._read_oom_count() > self._initial_oom_count

    def set_frozen(self, frozen: bool) -> None:
        """Freeze or thaw all processes. Unlike SIGSTOP, a freeze cannot be undone by the task's user."""
        self._write_setting("cgroup.freeze", int(frozen))

    def kill(self) -> None:
        """Kill all processes at once, however fast they fork."""
        self._write_setting("cgroup.kill", 1)
