"""Append whole lines to an output file that several tasks write to."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile

_CHUNK_BYTES = 4 * 2**20
_LOCK_TIMEOUT_SECONDS = 2.0
_LOCK_RETRY_SECONDS = 0.001


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of `data`, continuing after short writes."""
    while data:
        data = data[os.write(descriptor, data) :]


class LineWriter:
    """Buffer a task's output until a newline arrives. A line longer than one chunk is buffered on disk."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._buffer = SpooledTemporaryFile(_CHUNK_BYTES)  # noqa: SIM115
        self._use_lock = True

    def write(self, data: bytes) -> None:
        """Append the lines that `data` completes, and buffer the remainder."""
        lines, newline, remainder = data.rpartition(b"\n")
        if newline:
            self._buffer.write(lines + newline)
            self._flush_buffer()
        self._buffer.write(remainder)

    def close(self) -> None:
        """Append an unterminated last line unchanged. The caller closes the descriptor."""
        with self._buffer:
            if self._buffer.tell():
                self._flush_buffer()

    def _flush_buffer(self) -> None:
        self._buffer.seek(0)
        with self._lock_file():
            while chunk := self._buffer.read(_CHUNK_BYTES):
                write_all(self._descriptor, chunk)
        self._buffer.seek(0)
        self._buffer.truncate()

    @contextmanager
    def _lock_file(self) -> Iterator[None]:
        """Exclude other runners: O_APPEND is not atomic on NFS, and a long line takes several writes."""
        self._use_lock = self._use_lock and self._acquire_lock()
        try:
            yield
        finally:
            if self._use_lock:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _acquire_lock(self) -> bool:
        """Never block indefinitely: the holder may be stopped, and the runner must enforce limits."""
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError, PermissionError:
                time.sleep(_LOCK_RETRY_SECONDS)
            except OSError:
                return False  # The file system does not support locks.
            else:
                return True
        return False
