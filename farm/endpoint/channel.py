"""Messages between the head and its peers. Each has a JSON header and a binary payload."""

import json
import socket
import struct
from typing import Any

MAX_PAYLOAD_BYTES = 1 << 23
_MAX_HEADER_BYTES = 1 << 20
_LENGTHS = struct.Struct("<II")

type Header = dict[str, Any]


class Channel:
    """A connected socket that carries messages. Every failure is an OSError."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def close(self) -> None:
        """Close the socket."""
        self.socket.close()

    def send(self, header: Header, payload: bytes = b"") -> None:
        """Send one message."""
        encoded = json.dumps(header).encode()
        self.socket.sendall(_LENGTHS.pack(len(encoded), len(payload)) + encoded + payload)

    def receive(self) -> tuple[Header, bytes]:
        """Return the header and the payload of the next message."""
        header_size, payload_size = _LENGTHS.unpack(self.read_exactly(_LENGTHS.size))
        if header_size > _MAX_HEADER_BYTES or payload_size > MAX_PAYLOAD_BYTES:
            raise ConnectionError(f"a message of {header_size + payload_size} bytes exceeds the limit")
        return json.loads(self.read_exactly(header_size)), self.read_exactly(payload_size)

    def read_exactly(self, size: int) -> bytes:
        """Return the next `size` bytes."""
        buffer = bytearray(size)
        remaining = memoryview(buffer)
        while remaining:
            if not (count := self.socket.recv_into(remaining)):
                raise ConnectionError("the connection was closed")
            remaining = remaining[count:]
        return bytes(buffer)
