"""Ship the node's logs to the head's blob store, and delete each once the head has synced it."""

import logging
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple
lazy from compression import zstd

from farm.errors import FarmError, UnreachableError
from farm.store import head, logs
from workers.node import Node
from workers.runner.log_files import delete_log, get_markers_directory, read_shipped_size
lazy from farm.endpoint.channel import Channel
lazy from farm.endpoint.head import HeadAddress, call_head

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 1
_FLUSH_RETRY_SECONDS = 0.2
_BATCH_BYTES = 2 << 20
_BATCH_CHUNKS = 100
_PASS_BYTES_PER_LOG = 64 << 20
"""A pass moves on to the next log after this much, so that one large log does not delay the others."""


class _Log(NamedTuple):
    job: int
    runner: str


class _Chunk(NamedTuple):
    log: _Log
    offset: int
    data: bytes


class Shipper:
    """A thread of the agent. It keeps no state that a restart would need."""

    def __init__(self, node: Node) -> None:
        self._node, self._directory = node, node.registration.logs
        self._connection = node.connect()
        self._address: HeadAddress | None = None
        self._offsets: dict[_Log, int] = {}
        """The size up to which the head has synced each log."""
        self._wakeup, self._flushed = threading.Event(), threading.Event()
        self._flush_requested_at: float | None = None
        self._progress_at = 0.0
        self._published_error: str | None = ""
        self.error: str | None = None

    def start(self) -> None:
        """Start shipping in the background."""
        threading.Thread(target=self._run_loop, daemon=True).start()

    def flush(self, wait_seconds: float) -> bool:
        """Ship all remaining output, after the last task. Return True once no log waits for the head."""
        if self._flush_requested_at is None:
            self._flush_requested_at = time.monotonic()
            self._wakeup.set()
        return self._flushed.wait(wait_seconds)

    def cancel_flush(self) -> None:
        """Resume periodic shipping, because the node runs a task again."""
        self._flush_requested_at = None
        self._flushed.clear()

    @property
    def stalled_seconds(self) -> float:
        """How long the flush has made no progress."""
        return time.monotonic() - max(self._progress_at, self._flush_requested_at or 0)

    def _run_loop(self) -> None:
        while True:
            self._wakeup.clear()
            flush_requested_at, is_complete = self._flush_requested_at, False
            try:
                is_complete, self.error = self._ship_logs(), None
            except (FarmError, OSError) as error:
                if str(error) != self.error:
                    log.warning("cannot ship output: %s", error)
                self.error = str(error)
            self._publish_error()
            if is_complete and flush_requested_at and flush_requested_at == self._flush_requested_at:
                self._flushed.set()
            if is_complete or self.error:
                self._wakeup.wait(_FLUSH_RETRY_SECONDS if self._flush_requested_at else _INTERVAL_SECONDS)

    def _publish_error(self) -> None:
        if self._address and self.error != self._published_error:
            with suppress(FarmError):
                head.write_shipping_error(self._connection, self._node.registration.name, self.error)
                self._published_error = self.error

    def _find_head(self) -> HeadAddress | None:
        """Return the head to ship to, or None if the output belongs on this node."""
        if self._address and self._address.shares_home(self._directory):
            return None
        with os.scandir(self._directory) as entries:
            if not any(entry.name.isdigit() for entry in entries):
                return None
        # The head may be reachable while the store is not.
        with suppress(UnreachableError):
            self._address = head.read_head_address(self._connection)
        address = self._address
        return (
            address
            if address and address.is_routable() and not address.shares_home(self._directory)
            else None
        )

    def _ship_logs(self) -> bool:
        """Make one pass over the logs. Return False if another pass must follow at once."""
        if (address := self._find_head()) is None:
            return True
        sizes = self._measure_logs()
        # Listed after the logs, so that the runner of a new log is not mistaken for a dead one.
        live_runners = set(os.listdir(self._node.runners_directory))
        self._offsets = {
            each: self._offsets[each] if each in self._offsets else read_shipped_size(self._directory, *each)
            for each in sizes
        }
        pending = {each: size for each, size in sizes.items() if size > self._offsets[each]}
        offsets_before = dict(self._offsets)
        if pending:
            with closing(head.connect_to_published_head(self._connection, address)) as channel:
                self._send_logs(channel, pending, live_runners)
        for each, size in sizes.items():
            # A log that is still growing is kept, so that it is not deleted and created again in every pass.
            is_quiet = each not in pending or each.runner not in live_runners or self._flush_requested_at
            if is_quiet and size <= self._offsets[each]:
                with suppress(FileNotFoundError):
                    delete_log(self._directory, *each, self._offsets[each])
        self._delete_markers(live_runners)
        return not any(offsets_before[each] != self._offsets[each] < size for each, size in pending.items())

    def _measure_logs(self) -> dict[_Log, int]:
        sizes = {}
        for path in Path(self._directory).glob("[0-9]*/*.log"):
            with suppress(FileNotFoundError):
                sizes[_Log(int(path.parent.name), path.stem)] = path.stat().st_size
        return sizes

    def _delete_markers(self, live_runners: set[str]) -> None:
        for path in Path(get_markers_directory(self._directory)).glob("*"):
            if path.name not in live_runners:
                shutil.rmtree(path, ignore_errors=True)

    def _send_logs(self, channel: Channel, sizes: dict[_Log, int], live_runners: set[str]) -> None:
        batch: list[_Chunk] = []
        for each, size in sizes.items():
            for chunk in self._read_chunks(each, size, each.runner in live_runners):
                batch.append(chunk)
                if len(batch) == _BATCH_CHUNKS or sum(len(part.data) for part in batch) >= _BATCH_BYTES // 2:
                    self._send_batch(channel, batch, live_runners)
                    batch = []
                    if self._offsets[each] != chunk.offset + len(chunk.data):
                        break
        if batch:
            self._send_batch(channel, batch, live_runners)

    def _read_chunks(self, source: _Log, size: int, is_live: bool) -> Iterator[_Chunk]:
        offset = self._offsets[source]
        end = min(size, offset + _PASS_BYTES_PER_LOG)
        with suppress(FileNotFoundError), open(logs.get_log_path(self._directory, *source), "rb") as file:
            while offset < end:
                data = os.pread(file.fileno(), min(_BATCH_BYTES, size - offset), offset)
                # A live runner truncates a frame that it could not write completely.
                if not (data := data[: logs.measure_whole_frames(data)] if is_live else data):
                    return
                yield _Chunk(source, offset, data)
                offset += len(data)

    def _send_batch(self, channel: Channel, batch: list[_Chunk], live_runners: set[str]) -> None:
        parameter = zstd.CompressionParameter
        payload = zstd.compress(
            b"".join(chunk.data for chunk in batch),
            options={parameter.compression_level: 1, parameter.checksum_flag: 1},
        )
        chunks = [(*chunk.log, chunk.offset, len(chunk.data)) for chunk in batch]
        reply, _ = call_head(channel, {"operation": "append_logs", "chunks": chunks}, payload)
        for chunk, size in zip(batch, reply["sizes"], strict=True):
            end = chunk.offset + len(chunk.data)
            if chunk.log.runner not in live_runners:
                self._offsets[chunk.log] = size
            else:
                # The head's copy may end inside a frame, and frames can only be counted from a boundary.
                self._offsets[chunk.log] = end if size >= end else 0
        self._progress_at = time.monotonic()
