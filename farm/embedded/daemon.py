"""Execute a program without the caller's descriptors, signal settings, directory or low soft limits.

This file also runs as a script without site-packages, so it imports only the standard library.
"""

import os
import resource
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn


def exec_clean(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process with `command`, which keeps only the three standard streams."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.chdir("/")
    os.closerange(3, max(int(name) for name in os.listdir("/proc/self/fd")) + 1)
    os.execve(command[0], list(command), environment)


def _raise_soft_limits() -> None:
    """Raise the soft limits that suit a single command but would kill a long-lived process."""
    for number in (resource.RLIMIT_CPU, resource.RLIMIT_FSIZE, resource.RLIMIT_AS, resource.RLIMIT_DATA):
        hard = resource.getrlimit(number)[1]
        resource.setrlimit(number, (hard, hard))
    for number, minimum in ((resource.RLIMIT_NOFILE, 1024), (resource.RLIMIT_NPROC, 4096)):
        soft, hard = resource.getrlimit(number)
        resource.setrlimit(number, (min(max(soft, minimum), hard), hard))


def _spawn_detached(command: Sequence[str]) -> None:
    """Fork `command` and print its pid. It is reparented to init, so the caller has no child to reap."""
    if pid := os.fork():
        print(pid)
        return
    os.dup2(2, 1)
    os.umask(0o077)
    _raise_soft_limits()
    exec_clean(command, os.environ)


if __name__ == "__main__":
    _spawn_detached(sys.argv[1:])
