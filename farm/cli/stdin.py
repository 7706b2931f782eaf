"""Decide whether `farm run` and `farm submit` pass their standard input to the tasks."""

import os
import re
import select
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from farm.display.warnings import print_warning
from farm.errors import InputError
from farm.model.command.shell_hazards import SHELLS, WRAPPERS

_STDIN_READER = re.compile(
    r"(--(each|stdin)=)?(\w+:)?(-|PATH)|[^@]+=@(-|PATH)".replace("PATH", "/dev/(stdin|fd/0)")
)
_NOTICE_DELAY_SECONDS = 2
_USER_SWITCHERS = frozenset(["su", "runuser", "doas"])


def should_forward_stdin(arguments: Sequence[str]) -> bool:
    """Return True if standard input was redirected for this command and none of `arguments` reads it."""
    readers = [
        argument
        for option, argument in zip(["", *arguments], arguments, strict=False)
        if _STDIN_READER.fullmatch(argument) and option not in ("-o", "-e", "--stdout", "--stderr")
    ]
    if len(readers) > 1:
        raise InputError(f"standard input is given twice, as {' and '.join(readers)}; use a file for one")
    return not readers and _is_redirected()


def wait_for_stdin() -> None:
    """Wait briefly for data, and explain the delay if none arrives."""
    if not _is_stdin_readable(_NOTICE_DELAY_SECONDS):
        print_warning(
            "waiting for standard input, which the tasks will read; add </dev/null if there is none"
        )


def _is_stdin_readable(timeout: float) -> bool:
    return bool(select.select([0], [], [], timeout)[0])


def _is_redirected() -> bool:
    """Return True if descriptor 0 is a pipe, a socket or a file with data that is meant for this command.

    In `while read x; do farm run ...; done < list` the shell shares it, and the loop needs the other lines.
    A pipe that the caller controls counts only if the caller has already written to it or closed it.
    """
    try:
        own_status = os.fstat(0)
    except OSError:
        return False
    if stat.S_IFMT(own_status.st_mode) not in (stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFREG):
        return False
    parent, parent_name = Path(f"/proc/{os.getppid()}"), ""
    try:
        while True:
            parent_name = (parent / "comm").read_text(errors="replace").strip()
            if not os.path.samestat(own_status, (parent / "fd/0").stat()):
                break
            if parent_name not in WRAPPERS and _has_read_input(parent):
                return False
            parent = Path("/proc", (parent / "stat").read_bytes().rpartition(b")")[2].split()[1].decode())
        if not stat.S_ISSOCK(own_status.st_mode) and not _controls_pipe(parent, own_status):
            return True
    except OSError:
        # The parent belongs to another user. A shell or `sudo` may share the descriptor with a loop, whereas
        # sshd does not, nor does init after it has adopted this process from a producer that has exited.
        if parent_name in SHELLS | WRAPPERS | _USER_SWITCHERS:
            return False
    return _is_stdin_readable(0)


def _has_read_input(process: Path) -> bool:
    """Return False if `process`, a directory in /proc, has made no `read` system call since it was forked.

    That holds for the subshell of `data | function` or `tee >(farm ... | gzip)`, but not for a `read` loop.
    """
    try:
        return "syscr: 0\n" not in (process / "task" / process.name / "io").read_text()
    except OSError:
        return True


def _controls_pipe(process: Path, pipe_status: os.stat_result) -> bool:
    """Return True if `process`, a directory in /proc, holds the pipe as `Popen(stdin=PIPE)` does.

    Such a caller may never write to the pipe or close it. The caller is instead a producer, however slow, if
    a user has redirected its output into the pipe, as in `tee >(farm ...)` or `command > >(farm ...)`.
    """
    if (process / "exe").readlink().name in SHELLS:
        return False
    descriptors = set()
    for link in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            # The permissions of the link show the descriptor's access mode.
            if link.lstat().st_mode & stat.S_IWUSR and os.path.samestat(pipe_status, link.stat()):
                descriptors.add(link.name)
    named_descriptors = re.findall(r"/fd/(\d+)", os.fsdecode((process / "cmdline").read_bytes()))
    return bool(descriptors) and descriptors.isdisjoint(["1", "2", *named_descriptors])
