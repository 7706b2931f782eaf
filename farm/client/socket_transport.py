"""The transport to the server of a shared farm, which identifies the user by the socket's credentials."""

import os
import select
import socket
import time
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

from farm.backoff import generate_delays
from farm.errors import FarmError, UnreachableError
from farm.model import limits
from farm.protocol import codec
from farm.protocol.base import Request, StreamRequest
from farm.protocol.framing import FrameKind, check_request_size, pack_frame, read_frame, send_frames

_HELLO_TIMEOUT = 30


class _Connection:
    """A connection that carries one request at a time."""

    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.reader = self.socket.makefile("rb")
        self._pid = os.getpid()

    def is_usable(self) -> bool:
        """Return True if this process opened the idle connection and the server has not closed it."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return self._pid == os.getpid() and not poller.poll(0)

    def read_item(self) -> bytes | None:
        """Return the next item, or None at the end of the response. Raise an error that the server sent."""
        kind, payload = read_frame(self.reader)
        if kind == FrameKind.ERROR:
            raise codec.decode_error(payload)
        return payload if kind == FrameKind.ITEM else None

    def close(self) -> None:
        self.reader.close()
        self.socket.close()

    __del__ = close


class SocketTransport:
    """A `Transport` to the socket at `path`. With `user`, an administrator acts as that user.

    Once the server has replied, connecting is retried for `retry_timeout` seconds, which covers its restart.
    A request is never sent twice.
    """

    def __init__(self, path: str, user: str | None = None, *, retry_timeout: float = 10) -> None:
        self._path, self._user, self._retry_timeout = path, user, retry_timeout
        self._idle_connections: list[_Connection] = []
        self._has_connected = False

    @property
    def address(self) -> str:
        return self._path

    def _make_unreachable_error(self, error: OSError | EOFError) -> UnreachableError:
        return UnreachableError(
            f"the shared farm at {self._path} does not answer ({getattr(error, 'strerror', None) or error}):"
            " an administrator starts it with `farm up`, or on another host with `farm server start`"
        )

    def _open_connection(self) -> _Connection:
        connection = _Connection()
        try:
            connection.socket.connect(self._path)
            connection.socket.settimeout(_HELLO_TIMEOUT)
            # A server that refuses the connection closes it after sending the reason.
            with suppress(BrokenPipeError):
                send_frames(connection.socket, pack_frame(FrameKind.HELLO, os.fsencode(self._user or "")))
            connection.read_item()
            connection.socket.settimeout(None)
        except BaseException:
            connection.close()
            raise
        self._has_connected = True
        return connection

    def _take_connection(self) -> _Connection:
        with suppress(IndexError):
            while not (connection := self._idle_connections.pop()).is_usable():
                connection.close()
            return connection
        deadline = time.monotonic() + (self._retry_timeout if self._has_connected else 0)
        delays = generate_delays(0.01, 0.25)
        while True:
            try:
                return self._open_connection()
            except (OSError, EOFError) as error:
                if time.monotonic() >= deadline:
                    raise self._make_unreachable_error(error) from None
            time.sleep(next(delays))

    def _send_request(self, request: codec.AnyRequest) -> Generator[Any]:
        data = codec.encode_request(request)
        check_request_size(len(data), limits.REQUEST_BYTES)
        connection = self._take_connection()
        try:
            send_frames(connection.socket, pack_frame(FrameKind.REQUEST, data))
            while (item := connection.read_item()) is not None:
                yield codec.decode_response(request, item)
        except BaseException as error:
            connection.close()  # This also ends a stream in the server.
            if isinstance(error, OSError | EOFError) and not isinstance(error, FarmError):
                raise self._make_unreachable_error(error) from None
            raise
        self._idle_connections.append(connection)

    def send[Response](self, request: Request[Response]) -> Response:
        responses: list[Response] = list(self._send_request(request))
        return responses[0]

    def stream[Item](self, request: StreamRequest[Item]) -> Generator[Item]:
        return self._send_request(request)

    def is_reachable(self) -> bool:
        try:
            with closing(self._open_connection()):
                return True
        except OSError, EOFError:
            return False

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle_connections.pop().close()
