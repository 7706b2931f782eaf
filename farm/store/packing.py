"""msgpack as Redis's Lua uses it: with one string type, which may hold any bytes."""

from datetime import UTC, datetime
from typing import Any

import msgpack


def create_packer() -> Any:
    """Return a reusable packer. It is not thread-safe."""
    return msgpack.Packer(use_bin_type=False, unicode_errors="surrogateescape")


def pack(value: object) -> bytes:
    """Pack a value. Both bytes and str become msgpack strings."""
    packed: bytes = create_packer().pack(value)
    return packed


def unpack(packed: bytes) -> Any:
    """Unpack a value, with strings as str. Lua packs an empty map as a list: see `LuaMap`."""
    return msgpack.unpackb(packed, unicode_errors="surrogateescape")


def unpack_all(packed: bytes) -> list[Any]:
    """Unpack values that were packed one after another."""
    unpacker = msgpack.Unpacker(unicode_errors="surrogateescape", max_buffer_size=len(packed) + 1)
    unpacker.feed(packed)
    return list(unpacker)


def to_datetime(milliseconds: float) -> datetime:
    """Convert a time on the store's clock to a datetime."""
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
