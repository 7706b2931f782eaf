"""Fetching a point-in-time copy of the store through Redis's replication protocol."""

from collections.abc import Iterator
from io import BufferedReader

import redis

from farm.endpoint.redis_internals import get_socket
from farm.errors import RefusedError, UnreachableError
from farm.store.connection import StoreConnection

_CHUNK_BYTES = 1 << 20
_CLOSED_MESSAGE = "the server closed the connection"


def _read_exactly(stream: BufferedReader, size: int) -> Iterator[bytes]:
    while size:
        if not (chunk := stream.read(min(size, _CHUNK_BYTES))):
            raise ConnectionError(_CLOSED_MESSAGE)
        size -= len(chunk)
        yield chunk


def _read_until(stream: BufferedReader, delimiter: bytes) -> Iterator[bytes]:
    tail = b""
    while tail != delimiter:
        if not (chunk := stream.read1(_CHUNK_BYTES)):
            raise ConnectionError(_CLOSED_MESSAGE)
        data = tail + chunk
        tail = data[-len(delimiter) :]
        yield data[: -len(delimiter)]


def stream_snapshot(connection: StoreConnection) -> Iterator[bytes]:
    """Yield an RDB file in chunks, whatever the store's format. Redis keeps serving meanwhile."""
    connection.run_with_retries(connection.redis.ping)
    replica = connection.redis.connection_pool.make_connection()
    try:
        # With `eof`, Redis sends the snapshot while it creates it, and needs no disk space for it.
        replica.send_command("REPLCONF", "capa", "eof", "rdb-only", "1")
        replica.read_response()
        replica.send_command("SYNC")
        with get_socket(replica).makefile("rb") as stream:
            while (header := stream.readline()) == b"\n":
                pass
            if header.startswith(b"$EOF:"):
                yield from _read_until(stream, header[5:-2])
            elif header.startswith(b"$"):
                yield from _read_exactly(stream, int(header[1:]))
            elif header:
                raise redis.ResponseError(header[1:].decode().strip())
            else:
                raise ConnectionError(_CLOSED_MESSAGE)
    except redis.ResponseError as error:
        raise RefusedError(
            f"the Redis at {connection.address} refused a snapshot ({error}): allow SYNC and REPLCONF"
        ) from None
    except (OSError, redis.RedisError) as error:
        raise UnreachableError(
            f"the backup of the farm at {connection.address} was interrupted ({error}): try again"
        ) from None
    finally:
        replica.disconnect()
