"""Tasks' output: the layout of a runner's log, and reading it from a disk, the head or its node."""

import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any
lazy from pathlib import Path

from farm.errors import MissingOutputError
from farm.model.records import LogLocation
from farm.store.scripts import get_channel_name
lazy from farm.store import nodes
lazy from farm.store.connection import StoreConnection
lazy from farm.store.head import START_SECONDS, HeadLogs
lazy from farm.store.schema.control import FileRange, ReadMessage

FRAME = struct.Struct("<BIII")
"""The header of each chunk of output: descriptor (1 or 2), claim serial, task ordinal and length."""

CHUNK_BYTES = 1 << 16
"""The maximum size of the output in one frame."""

_BLOCK_BYTES = 1 << 20
_CACHE_BYTES = 32 * _BLOCK_BYTES
_REPLY_TIMEOUT = 10


def get_log_path(directory: str, job: int, runner: str) -> str:
    """Return the path of the log that one runner writes for one job."""
    return f"{directory}/{job}/{runner}.log"


def get_shipped_logs_directory(blob_directory: Path, identity: str) -> Path:
    """Return the head's directory for the logs of the store `identity`. It has the layout of a node's."""
    return blob_directory / identity / "logs"


def measure_whole_frames(block: bytes) -> int:
    """Return the size of the complete frames at the start of `block`, with any hole that precedes them."""
    end = len(block) - len(block.lstrip(b"\0"))
    while end + FRAME.size <= len(block):
        if (next_end := end + FRAME.size + FRAME.unpack_from(block, end)[3]) > len(block):
            break
        end = next_end
    return end


def _starts_with_frame(block: bytes) -> bool:
    """Return True if `block` starts with a complete frame, and not with the hole that shipping leaves."""
    return (
        len(block) >= FRAME.size and block[0] != 0 and FRAME.size + FRAME.unpack_from(block)[3] <= len(block)
    )


def get_previous_attempt_path(path: str, attempt: int) -> str:
    """Return the path to which a task's output file is moved when its next attempt starts."""
    return f"{path}.attempt{attempt}"


def _read_block(path: str, offset: int, length: int) -> bytes | None:
    try:
        with open(
            path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
        ) as file:
            return os.pread(file.fileno(), length, offset)
    except OSError:
        return None


def serve_read_request(
    connection: StoreConnection,
    message: ReadMessage,
    read_block: Callable[[str, int, int], bytes | None] = _read_block,
) -> None:
    """On a node, answer a `read` control message. Pub/sub keeps the output off the store's disk."""
    block = read_block(message["path"], message["offset"], message.get("length", _BLOCK_BYTES))
    connection.execute_command(
        "PUBLISH", message["reply"], message["number"].encode() + (b"-" if block is None else b"+" + block)
    )


class NodeFiles:
    """Reads files that nodes have written. It is not thread-safe."""

    def __init__(self, connection: StoreConnection) -> None:
        self.grace = 0.0
        """The seconds that a node gets to come back, as after a restart, when it first fails to answer."""
        self._connection = connection
        self.head = HeadLogs(connection)
        self._head_deadline = 0.0
        self._locations: dict[str, tuple[str, str]] = {}
        self._unreachable_until: dict[str, float] = {}
        self._blocks: dict[str, tuple[int, bytes]] = {}
        self._cached_bytes = 0
        self._subscriber: Any = None
        self._channel = get_channel_name(connection.address.db, f"reply:{os.urandom(8).hex()}")

    def close(self) -> None:
        """Close the connection to the head, and unsubscribe from nodes' replies."""
        self.head.close()
        if self._subscriber:
            self._subscriber.close()

    def _get_location(self, node: str) -> tuple[str, str]:
        if node not in self._locations:
            self._locations[node] = nodes.read_log_location(self._connection, node)
        return self._locations[node]

    def _send_read_request(self, node: str, file_range: FileRange) -> bytes | None:
        """Send a read request, and return the node's reply or None."""
        connection, number = self._connection, os.urandom(4).hex()
        if not self._subscriber:
            self._subscriber = connection.redis.pubsub()
            connection.run_with_retries(lambda: self._subscriber.subscribe(self._channel))
            connection.run_with_retries(lambda: self._subscriber.get_message(timeout=_REPLY_TIMEOUT))
        request: ReadMessage = {**file_range, "type": "read", "reply": self._channel, "number": number}
        is_subscribed = nodes.send_control_message(connection, node, request)
        while is_subscribed and (
            message := connection.run_with_retries(
                lambda: self._subscriber.get_message(timeout=_REPLY_TIMEOUT)
            )
        ):
            if message["type"] != "message":
                # The listener has reconnected, and may have missed the reply.
                is_subscribed = nodes.send_control_message(connection, node, request)
            elif message["data"][:8] == number.encode():
                return bytes(message["data"][8:])
        return None

    def request_block(
        self,
        node: str,
        path: str,
        offset: int,
        length: int = _BLOCK_BYTES,
        *,
        account: tuple[str, int] | None = None,
    ) -> bytes | None:
        """Return a block of a file as `node` reads it, or None if there is no such file.

        A shared farm's node reads a file other than its own logs only as `account`, a name and a uid.
        """
        request: FileRange = {"path": path, "offset": offset, "length": length, "account": account}
        deadline = time.monotonic() + (0 if node in self._unreachable_until else self.grace)
        while (requested := time.monotonic()) >= self._unreachable_until.get(node, 0):
            if reply := self._send_read_request(node, request):
                self._unreachable_until.pop(node, None)
                return reply[1:] if reply[:1] == b"+" else None
            if (now := time.monotonic()) >= deadline:
                # A request to a frozen node waits for the timeout, so do not repeat it for each task.
                self._unreachable_until[node] = now + 5 * (now - requested)
                break
            time.sleep(0.1)
        raise MissingOutputError(
            f"the output is in {path} on node {node}, which does not answer: start that node"
        )

    def shares_directory(self, node: str) -> bool:
        """Return True if this host can read the log directory of `node`."""
        # The directory's name contains the node's random instance id, so it cannot be a different one.
        return os.access(self._get_location(node)[1], os.R_OK)

    def shares_hostname(self, node: str) -> bool:
        """Return True if `node` registered with this host's name."""
        return self._get_location(node)[0] == os.uname().nodename

    def is_local(self, node: str) -> bool:
        """Return True if `node` runs on this host, with the same file system."""
        return self.shares_hostname(node) and self.shares_directory(node)

    def read_block(self, node: str, path: str, offset: int, length: int = _BLOCK_BYTES) -> bytes | None:
        """Return a block of a file, or None if there is no such file."""
        host, directory = self._get_location(node)
        if not self.shares_directory(node):
            return self.request_block(node, path, offset, length)
        if path.startswith(directory):
            return _read_block(path, offset, length)
        if host == os.uname().nodename and (block := _read_block(path, offset, length)) is not None:
            return block
        # Hosts that share FARM_HOME may not share this path, so a local file is only a fallback.
        try:
            return self.request_block(node, path, offset, length)
        except MissingOutputError:
            if (block := _read_block(path, offset, length)) is None and host != os.uname().nodename:
                raise
            return block

    def _cache_block(self, path: str, start: int, block: bytes) -> None:
        """Cache each log's latest block, because consecutive tasks alternate between many logs."""
        self._cached_bytes += len(block) - len(self._blocks.pop(path, (0, b""))[1])
        self._blocks[path] = start, block
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= len(self._blocks.pop(next(iter(self._blocks)))[1])

    def has_log_through(self, node: str, location: LogLocation, end: int) -> bool:
        """Return True if this host or the head has the log up to the offset `end`. The node is not asked."""
        path = get_log_path(self._get_location(node)[1], location.job, location.runner)
        return bool(
            _read_block(path, end - 1, 1)
            or self.head.read_block(node, location.job, location.runner, end - 1, 1)
        )

    def _read_log_block(self, node: str, location: LogLocation, path: str, offset: int) -> bytes:
        """Return a block that starts with the frame at `offset`, or b"" at the end of an open-ended log."""
        length = _BLOCK_BYTES
        if location.end is not None:
            length = min(max(location.end - offset, CHUNK_BYTES), _BLOCK_BYTES)

        def read_from_head() -> bytes | None:
            block = self.head.read_block(node, location.job, location.runner, offset, length)
            return block if block and _starts_with_frame(block) else None

        # The head comes first, so that bulk data does not pass through Redis.
        if not self.shares_directory(node) and (block := read_from_head()):
            return block
        node_error = None
        try:
            block = self.read_block(node, path, offset, length)
        except MissingOutputError as error:
            block, node_error = None, error
        if block and _starts_with_frame(block):
            return block
        is_shipped = block is not None and block.startswith(b"\0")
        if location.end is None and block is not None and not is_shipped:
            return b""
        # The node may have shipped and deleted the log in the meantime.
        if block := read_from_head():
            return block
        if location.end is None and not (node_error or is_shipped):
            return b""
        # The head's server starts shortly after `farm up` returns, so it is awaited once.
        self._head_deadline = self._head_deadline or time.monotonic() + START_SECONDS
        while self.head.error and time.monotonic() < self._head_deadline:
            time.sleep(0.1)
            if block := read_from_head():
                self._head_deadline = 0
                return block
        if self.head.error:
            raise MissingOutputError(f"the output is not available from node {node}, and {self.head.error}")
        raise node_error or MissingOutputError(
            f"the output is lost: {path} on node {node} has been deleted or cut short"
        )

    def read_frames(
        self, node: str, location: LogLocation, ordinal: int, offset: int
    ) -> Iterator[tuple[int, bytes, int]]:
        """Yield an attempt's output from `offset` on, as the descriptor, the data and the next offset."""
        path = get_log_path(self._get_location(node)[1], location.job, location.runner)
        start, block = self._blocks.get(path, (0, b""))
        while location.end is None or offset < location.end:
            index = offset - start
            if 0 <= index <= len(block) - FRAME.size and block[index]:
                descriptor, serial, frame_ordinal, length = FRAME.unpack_from(block, index)
                stop = index + FRAME.size + length
                if serial > location.serial:
                    return
                if stop <= len(block):
                    offset = start + stop
                    if (serial, frame_ordinal) == (location.serial, ordinal):
                        yield descriptor, block[stop - length : stop], offset
                    continue
            start, block = offset, self._read_log_block(node, location, path, offset)
            if not block:
                return
            self._cache_block(path, start, block)
