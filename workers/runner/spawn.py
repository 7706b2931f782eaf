"""Spawn commands with the lowest overhead available in Python.

This calls the C function under `subprocess.Popen`, which costs a tiny task a tenth less than
`os.posix_spawn` and a third less than Popen itself. It is private, so tests/unit/test_spawn.py
fails if its arguments change or if it stops using vfork.
"""

import os
from _posixsubprocess import fork_exec
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

type Stdio = tuple[int, int, int]
"""The descriptors for stdin, stdout and stderr. A stdin of -1 inherits the runner's."""

EXEC_FAILED = 255
"""The exit code of a child in which exec failed."""

_fork_exec: Any = fork_exec


@lru_cache(maxsize=64)
def _list_executables(program: str, search_path: bytes) -> tuple[bytes, ...]:
    name = os.fsencode(program)
    return (
        (name,)
        if b"/" in name
        else tuple(os.path.join(directory, name) for directory in search_path.split(b":"))
    )


def _start_and_wait_for_exec(start: Callable[[], int]) -> int:
    """Return after exec, as vfork does, so that the runner's memory never counts as the task's."""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe:
        try:
            pid = start()
        finally:
            os.close(writer)
        pipe.read()
    return pid


class Spawner:
    """Spawn commands in the current directory and in new process groups, so `kill 0` spares the runner."""

    def __init__(self) -> None:
        self._errors = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def prepare(
        self,
        argv: list[str],
        environment: list[bytes],
        search_path: bytes,
        stdio: Stdio,
        umask: int,
        preexec: Callable[[], None] | None = None,
    ) -> Callable[[], int]:
        """Return a function that spawns the command and returns its pid. See `read_exec_error` for failures.

        `preexec` is called in the child, which requires a full fork instead of vfork.
        """
        stdin, stdout, stderr = stdio
        start = partial(
            _fork_exec, argv, _list_executables(argv[0], search_path), False, (), None, environment,
            stdin, -1, -1, stdout, -1, stderr, *self._errors,
            False, False, 0, None, None, None, umask, preexec,
        )  # fmt: skip
        return partial(_start_and_wait_for_exec, start) if preexec else start

    def read_exec_error(self, program: str) -> OSError | None:
        """After exit code EXEC_FAILED, return the exec error, or None if the command returned that code."""
        try:
            number = int(os.read(self._errors[0], 4096).split(b":")[1], 16)
        except BlockingIOError:
            return None
        return OSError(number, os.strerror(number), program)
