"""List and signal process trees through /proc.

Runners use this module for every supervised task, and the supervisor forks them, so it does not use psutil.
"""

import ctypes
import os
import signal
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress

RUNNER_VARIABLE = "FARM_RUNNER"
"""Names the runner in every task's environment, which identifies its processes after the node has died."""

launcher_pids: set[int] = set()
"""The children of this process that are launchers. They belong to no task."""

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 4, 15, 36
_libc = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, value: object) -> None:
    if _libc.prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def become_subreaper() -> None:
    """Adopt every orphaned descendant, whatever its session or process group."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def forbid_tracing() -> None:
    """Deny other processes of this user access to this one's memory, descriptors and environment."""
    _prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when `parent` exits. Exit now if it already has."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def set_process_name(name: str) -> None:
    """Set the name that `ps -o comm` and `top` show."""
    _prctl(_PR_SET_NAME, name.encode())


def read_proc_file(pid: int | str, name: str) -> bytes:
    """Return the content of /proc/`pid`/`name`, or b"" if the process is gone or access is denied."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def read_stat(pid: int | str, name: str = "stat") -> list[bytes]:
    """Return the fields of a `stat` file from the state (field 3 in proc(5)) on, or [] if it is gone."""
    return read_proc_file(pid, name).rpartition(b")")[2].split()


def _list_proc_directory(pid: int, name: str) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/{name}")
    except OSError:
        return []


def list_threads(pid: int) -> list[int]:
    """Return the thread ids of a process, the main thread first."""
    return list(map(int, _list_proc_directory(pid, "task")))


def _is_live(thread: int) -> bool:
    fields = read_stat(thread)
    return bool(fields) and fields[0] not in b"ZX"


def find_live_thread(pid: int) -> int | None:
    """Return the id of a thread that has not exited, or None if the process is a zombie or gone.

    Once the main thread has exited, /proc/PID shows no memory, descriptors or environment. /proc/TID does.
    """
    if _is_live(pid):
        return pid
    return next(filter(_is_live, list_threads(pid)), None)


def list_descriptors(pid: int) -> Iterator[tuple[str, str]]:
    """Yield the path in /proc and the link target of each descriptor. A non-dumpable process shows none."""
    for number in _list_proc_directory(pid, "fd"):
        path = f"/proc/{pid}/fd/{number}"
        with suppress(OSError):
            yield path, os.readlink(path)


def list_children(pid: int) -> list[int]:
    """Return the pids of the children of all threads of `pid`."""
    files = (read_proc_file(pid, f"task/{thread}/children") for thread in list_threads(pid))
    return [int(child) for file in files for child in file.split()]


def list_process_trees(roots: Iterable[int]) -> list[int]:
    """Return the pids in `roots` and those of all their descendants, parents first."""
    pids = list(roots)
    for pid in pids:
        pids += list_children(pid)
    return pids


def list_descendants() -> list[int]:
    """Return the pids of all descendants of this process, except its launchers."""
    return [pid for pid in list_process_trees(list_children(os.getpid())) if pid not in launcher_pids]


def kill_descendants() -> None:
    """In a subreaper, kill and reap the process trees of all children that are not launchers."""
    while children := [pid for pid in list_children(os.getpid()) if pid not in launcher_pids]:
        send_signals(list_process_trees(children), signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)


def find_descendants_by_name(name: str) -> list[int]:
    """Return the descendants of this process whose command name is `name`."""
    return [
        pid for pid in list_descendants() if read_proc_file(pid, "comm") == os.fsencode(name)[:15] + b"\n"
    ]


def send_signals(pids: Iterable[int], *signals: int) -> None:
    """Send each of `signals` to each of `pids`, skipping processes that are gone or not permitted."""
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            for number in signals:
                os.kill(pid, number)


def freeze_descendants() -> None:
    """Send SIGSTOP to all descendants, including those that are forked during the call."""
    stopped: set[int] = set()
    while running := [pid for pid in list_descendants() if pid not in stopped]:
        send_signals(running, signal.SIGSTOP)
        stopped.update(running)


def find_by_environment(entries: Set[bytes]) -> list[int]:
    """Return the live processes in or below each session in which a process has one of `entries`.

    An entry is a NAME=VALUE pair of the environment.
    """
    sessions: dict[int, bytes] = {}
    matching_sessions: set[bytes] = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if (thread := find_live_thread(pid)) and (fields := read_stat(pid)):
            sessions[pid] = fields[3]
            if not entries.isdisjoint(read_proc_file(thread, "environ").split(b"\0")):
                matching_sessions.add(fields[3])
    roots = [pid for pid, session in sessions.items() if session in matching_sessions]
    return [pid for pid in set(list_process_trees(roots)) if pid in sessions]
