"""The server's side of one client connection."""

import logging
import os
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from typing import BinaryIO

from farm.errors import FarmError, InputError, RefusedError
from farm.model import limits
from farm.model.units import format_size
from farm.protocol import codec
from farm.protocol.base import StreamRequest
from farm.protocol.framing import FrameKind, pack_frame, read_frame, send_frames
from farm.server.credentials import authenticate_user, read_peer_uid
from farm.service.access import Principal
from farm.service.dispatch import handle_request
from farm.store.connection import StoreConnection

log = logging.getLogger(__name__)

type Authenticator = Callable[[StoreConnection, int, str], Principal]

_MAX_HELLO_BYTES = 1024
_END_FRAME = pack_frame(FrameKind.END)


class _PeerClosedError(Exception):
    """The client has closed the connection."""


def _send_data(peer: socket.socket, data: bytes) -> None:
    try:
        send_frames(peer, data)
    except OSError:
        raise _PeerClosedError from None


def _receive_frame(reader: BinaryIO, expected_kind: FrameKind, max_size: int) -> bytes:
    try:
        kind, payload = read_frame(reader, max_size)
    except OSError, EOFError:
        raise _PeerClosedError from None
    if kind != expected_kind:
        raise InputError(f"malformed request: expected a frame of kind {expected_kind}, not {kind}")
    return payload


def _pack_item(item: object) -> bytes:
    return pack_frame(FrameKind.ITEM, codec.encode_response(item))


def _serve_requests(
    peer: socket.socket, reader: BinaryIO, connection: StoreConnection, authenticate: Authenticator
) -> None:
    requested_user = os.fsdecode(_receive_frame(reader, FrameKind.HELLO, _MAX_HELLO_BYTES))
    _send_data(peer, _END_FRAME)
    while True:
        request = codec.decode_request(_receive_frame(reader, FrameKind.REQUEST, limits.REQUEST_BYTES))
        principal = authenticate(connection, read_peer_uid(peer), requested_user)
        response = handle_request(connection, principal, request)
        if isinstance(request, StreamRequest):
            for item in response:
                _send_data(peer, _pack_item(item))
            _send_data(peer, _END_FRAME)
        else:
            _send_data(peer, _pack_item(response) + _END_FRAME)


def send_error(peer: socket.socket, error: FarmError) -> None:
    """Send `error`, unless the client has disconnected."""
    with suppress(_PeerClosedError):
        _send_data(peer, pack_frame(FrameKind.ERROR, codec.encode_error(error)))


def serve_connection(url: str, peer: socket.socket, authenticate: Authenticator = authenticate_user) -> None:
    """Serve `peer` until it disconnects or a request fails."""
    with peer, peer.makefile("rb") as reader, closing(StoreConnection(url)) as connection:
        try:
            _serve_requests(peer, reader, connection, authenticate)
        except _PeerClosedError:
            pass
        except FarmError as error:
            send_error(peer, error)
        except MemoryError:
            limit = format_size(limits.USER_MEMORY_BYTES)
            send_error(peer, RefusedError(f"your requests need more than {limit} of the server's memory"))
        except Exception:
            # The exception's text is not sent, since it could contain private data or the store's URL.
            log.exception("a request of uid %d failed", read_peer_uid(peer))
            send_error(peer, FarmError("the server could not handle the request, and its log has the cause"))
