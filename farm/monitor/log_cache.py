"""Caches the end of each output that is being viewed, so that a page refresh reads only the new bytes."""

import re
import threading
import time
from collections import deque
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from farm.client.client import Client
from farm.monitor.rows import TaskLocator
from farm.protocol.monitoring import ReadOutputBatch

_TAIL_BYTES = 128 * 1024
_MAX_TAILS = 32
_READ_SECONDS = 0.15
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class LogView(NamedTuple):
    """Pairs of a stream name and text, which follow `skipped_bytes` of earlier output."""

    segments: list[tuple[str, str]]
    skipped_bytes: int
    has_more: bool


def _render_terminal_text(data: bytes) -> str:
    """Decode `data`, remove ANSI escapes, and keep only the text after each line's last carriage return."""
    lines = _ANSI_ESCAPE.sub("", data.decode(errors="replace")).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


class _LogTail:
    """The last `_TAIL_BYTES` that have been read of one attempt's output."""

    def __init__(self, locator: TaskLocator, attempt: int) -> None:
        self.lock = threading.Lock()
        self.view = LogView([], 0, has_more=True)
        self._locator, self._attempt = locator, attempt
        self._offsets: dict[int, int] = {}
        self._chunks: deque[tuple[str, bytes]] = deque()
        self._size = self._skipped_bytes = 0
        self._is_complete = False

    def read_new_output(self, client: Client) -> LogView:
        """Read batches until the end of the output, or for about `_READ_SECONDS`."""
        deadline = time.monotonic() + _READ_SECONDS
        has_more = not self._is_complete
        while has_more and time.monotonic() < deadline:
            batch = client.transport.send(ReadOutputBatch(*self._locator, self._attempt, self._offsets))
            self._offsets, self._is_complete, has_more = batch.offsets, batch.is_complete, batch.has_more
            for stream, data in batch.chunks:
                self._append_chunk(stream, data)
        segments = [
            (stream, _render_terminal_text(b"".join(data for _, data in chunks)))
            for stream, chunks in groupby(self._chunks, key=itemgetter(0))
        ]
        self.view = LogView(segments, self._skipped_bytes, has_more)
        return self.view

    def _append_chunk(self, stream: str, data: bytes) -> None:
        self._chunks.append((stream, data))
        self._size += len(data)
        while (excess := self._size - _TAIL_BYTES) > 0:
            stream, data = self._chunks.popleft()
            if len(data) > excess:
                self._chunks.appendleft((stream, data[excess:]))
            self._size -= min(excess, len(data))
            self._skipped_bytes += min(excess, len(data))


class LogCache:
    """A thread-safe LRU cache of output tails.

    Each user has separate entries, because a cached tail is returned without an authorization check.
    """

    def __init__(self) -> None:
        self._tails: dict[tuple[str, TaskLocator, int], _LogTail] = {}
        self._lock = threading.Lock()

    def read_tail(self, client: Client, locator: TaskLocator, attempt: int) -> LogView:
        """Return the end of an attempt's output."""
        key = client.owner, locator, attempt
        with self._lock:
            self._tails[key] = tail = self._tails.pop(key, None) or _LogTail(locator, attempt)
            if len(self._tails) > _MAX_TAILS:
                del self._tails[next(iter(self._tails))]
        # A thread that holds the lock for longer is waiting for a node, so return the previous view.
        if not tail.lock.acquire(timeout=2 * _READ_SECONDS):
            return tail.view
        try:
            return tail.read_new_output(client)
        except Exception:
            with self._lock:
                self._tails.pop(key, None)
            raise
        finally:
            tail.lock.release()
