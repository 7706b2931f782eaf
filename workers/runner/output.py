"""Capture task output: tasks write to pipes, which the runner copies to its log or to output files."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from farm.model.command.descriptor_paths import resolve_descriptor
from farm.model.command.launch import Invocation
from farm.store.claims import Claim
from farm.store.logs import CHUNK_BYTES, get_previous_attempt_path
from workers.runner.output_log import OutputLog
from workers.runner.program import Program
from workers.runner.shared_output import LineWriter, write_all

_TAIL_BYTES = 1024


def open_nonblocking(path: str | bytes, flags: int) -> int:
    """Open `path` without blocking if it is a FIFO with no peer. The returned descriptor is blocking."""
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    os.set_blocking(descriptor, True)
    return descriptor


def _open_output(path: str, exclusive: bool, attempt: int, umask: int) -> int:
    with suppress(FileNotFoundError, NotADirectoryError):
        mode = os.stat(path).st_mode
        if stat.S_ISFIFO(mode):
            # A stalled reader would block the runner, which could then not enforce cancels and limits.
            raise OSError(errno.EINVAL, "a FIFO cannot be an output file; redirect to it with --shell", path)
        if exclusive and attempt > 1 and stat.S_ISREG(mode) and not os.path.islink(path):
            os.rename(path, get_previous_attempt_path(path, attempt - 1))
    previous_umask = os.umask(umask)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return open_nonblocking(
            path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if exclusive else 0)
        )
    finally:
        os.umask(previous_umask)


def _merges_stderr(program: Program, invocation: Invocation) -> bool:
    return program.launch.merge_stderr or (
        invocation.stdout is not None and invocation.stdout == invocation.stderr
    )


class OutputCapture:
    """The stdout and stderr pipes of a claim, and the log and files that they are copied to.

    All processes of a task exit before the next task starts, so the tasks of a claim share the pipes.
    """

    def __init__(self, log: OutputLog) -> None:
        self.readers: dict[int, int] = {}
        """The stream number (1 or 2) for the read end of each pipe."""
        self.error: OSError | None = None
        self.log_failed = False
        self.tail = b""
        self._writers = (-1, -1)
        self._job = self._serial = self._ordinal = 0
        self._log = log
        self._end = 0
        self._start: int | None = None
        self._files: dict[int, int] = {}
        self._unlogged: set[int] = set()
        self._line_writers: dict[int, LineWriter] = {}
        self._redirects: dict[int, int] = {}
        """The log stream of each stream whose path is /dev/stdout, /dev/stderr or an equivalent."""

    @contextmanager
    def open_pipes(self, claim: Claim) -> Iterator[None]:
        """Create the pipes for `claim`, and close them and the log on exit."""
        self._job, self._serial = claim.job, claim.serial
        descriptors: list[int] = []
        try:
            descriptors += os.pipe()
            descriptors += os.pipe()
            self.readers, self._writers = (
                {descriptors[0]: 1, descriptors[2]: 2},
                (descriptors[1], descriptors[3]),
            )
            for reader in self.readers:
                os.set_blocking(reader, False)
            yield
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
            self._log.close()

    @contextmanager
    def reuse_pipes(self, claim: Claim) -> Iterator[None]:
        """Inside `open_pipes`, use the same pipes for another `claim` of the same job."""
        self._serial = claim.serial
        try:
            yield
        finally:
            self._log.close()

    @contextmanager
    def discard_output(self) -> Iterator[None]:
        """Discard output between tasks, such as that of a reused interpreter's threads and exit handlers."""
        self.error, self._unlogged = None, {1, 2}
        try:
            yield
        finally:
            self._unlogged = set()

    def get_writers(self, program: Program, invocation: Invocation) -> tuple[int, int]:
        """Return the descriptors for a task's stdout and stderr."""
        return (self._writers[0], self._writers[0]) if _merges_stderr(program, invocation) else self._writers

    def begin_task(self, ordinal: int) -> None:
        """Attribute all further output to the task `ordinal`."""
        self._ordinal, self._start, self.error, self.log_failed, self.tail = ordinal, None, None, False, b""

    def open_files(self, program: Program, invocation: Invocation, attempt: int) -> None:
        """Open the task's --stdout and --stderr files, if it has any."""
        stderr = None if _merges_stderr(program, invocation) else invocation.stderr
        for stream, path in ((1, invocation.stdout), (2, stderr)):
            if not path:
                continue
            # Opening such a path here would give one of the runner's descriptors, not the task's.
            if (descriptor := resolve_descriptor(path)) is not None:
                if descriptor not in (1, 2):
                    raise OSError(errno.EBADF, f"a task has no output descriptor {descriptor}", path)
                self._redirects[stream] = descriptor
                continue
            exclusive = program.launch.owns_output(stream, self._ordinal)
            self._files[stream] = _open_output(path, exclusive, attempt, program.umask)
            if exclusive or path == os.devnull:
                self._unlogged.add(stream)
            else:
                # A shared file does not identify each line's task, so the stream is also logged.
                self._line_writers[stream] = LineWriter(self._files[stream])

    def copy_chunk(self, reader: int) -> None:
        """Copy one chunk from the pipe `reader`, which must be readable. A write error sets `error`."""
        data, stream = os.read(reader, CHUNK_BYTES), self.readers[reader]
        if stream == 2:
            self.tail = (self.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        if self.error:
            return
        try:
            if stream in self._line_writers:
                self._line_writers[stream].write(data)
            elif stream in self._files:
                write_all(self._files[stream], data)
            if stream not in self._unlogged:
                self._append_to_log(self._redirects.get(stream, stream), data)
        except OSError as error:
            self.error = error

    def _append_to_log(self, stream: int, data: bytes) -> None:
        self.log_failed = True
        start, self._end = self._log.append(self._job, self._serial, self._ordinal, stream, data)
        if self._start is None:
            self._start = start
        self.log_failed = False

    def end_task(self) -> tuple[int, int]:
        """Close the task's output files. Return the offset and length of its output in the log."""
        self._redirects.clear()
        while self._files:
            stream, descriptor = self._files.popitem()
            try:
                try:
                    if line_writer := self._line_writers.pop(stream, None):
                        line_writer.close()
                finally:
                    os.close(descriptor)
            except OSError as error:
                # NFS may report a full disk only on close.
                self.error = self.error or error
            self._unlogged.clear()
        return (0, 0) if self._start is None else (self._start, self._end - self._start)
