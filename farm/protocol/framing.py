"""The frames on a server's Unix socket: a kind, a length, and a payload from `farm.protocol.codec`.

The client sends HELLO, and the server replies with END or ERROR. Each REQUEST is then answered by any number
of ITEM frames, followed by END or ERROR. A request that is not a stream has exactly one item.
"""

import socket
import struct
from enum import IntEnum
from typing import BinaryIO

from farm.errors import InputError
from farm.model.units import format_size

HEADER = struct.Struct("<BQ")


class FrameKind(IntEnum):
    """The first byte of a frame."""

    HELLO = 1
    """The payload is the name of the user on whose behalf an administrator acts, or empty."""
    REQUEST = 2
    ITEM = 3
    END = 4
    ERROR = 5


def pack_frame(kind: FrameKind, payload: bytes = b"") -> bytes:
    """Return the bytes of one frame."""
    return HEADER.pack(kind, len(payload)) + payload


def send_frames(peer: socket.socket, data: bytes) -> None:
    """Send `data`. A closed peer raises OSError, even in a program that does not ignore SIGPIPE."""
    peer.sendall(data, socket.MSG_NOSIGNAL)


def check_request_size(size: int, max_size: int) -> None:
    """Raise InputError if `size` exceeds `max_size`."""
    if size > max_size:
        raise InputError(
            f"the request has {size:,} bytes, and a shared farm accepts {format_size(max_size)};"
            " submit fewer jobs or rows at once"
        )


def read_frame(reader: BinaryIO, max_size: int | None = None) -> tuple[int, bytes]:
    """Return the next frame's kind and payload. Raise EOFError if the peer has closed the connection."""
    if len(header := reader.read(HEADER.size)) < HEADER.size:
        raise EOFError("the connection was closed")
    kind, size = HEADER.unpack(header)
    if max_size is not None:
        check_request_size(size, max_size)
    if len(payload := reader.read(size)) < size:
        raise EOFError("the connection was closed")
    return kind, payload
