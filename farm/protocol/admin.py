"""Requests that concern the store as a whole."""

from dataclasses import dataclass

from farm.model.records import ServerInfo
from farm.protocol.base import Request, StreamRequest


@dataclass(frozen=True, slots=True)
class CheckStore(Request[list[str]]):
    """Return a message for each invariant that the store violates."""


@dataclass(frozen=True, slots=True)
class GetServerInfo(Request[ServerInfo]):
    """Return the Redis server's version and the settings that affect durability."""


@dataclass(frozen=True, slots=True)
class ReadBackup(StreamRequest[bytes]):
    """Yield the chunks of an RDB file with a consistent snapshot of the store."""
