"""Requests that concern the server and the head's blob store."""

from dataclasses import dataclass

from farm.protocol.base import Request, StreamRequest
from farm.protocol.query import TaskQuery


@dataclass(frozen=True, slots=True)
class HeadStatus:
    """The blob store. Either `free_bytes` or `error`, which says why the head does not answer, is set."""

    hostname: str
    directory: str
    port: int | None
    free_bytes: int | None = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class BackgroundStatus:
    """The state of the background loop and of shipping."""

    has_leader: bool
    head: HeadStatus | None
    shipping_errors: dict[str, str]
    """Why a node cannot ship its output, by node."""


@dataclass(frozen=True, slots=True)
class GetBackgroundStatus(Request[BackgroundStatus]):
    """Check the server and the head."""


@dataclass(frozen=True, slots=True)
class LogBlock:
    """The next block of the log whose path in a blob store is `name`."""

    name: str
    data: bytes


@dataclass(frozen=True, slots=True)
class ExportLogs(StreamRequest[LogBlock]):
    """Yield every log that the head has, one after another."""


@dataclass(frozen=True, slots=True)
class LostOutput:
    """An attempt whose output, or part of it, neither the head nor a live node has."""

    job: int
    step: str
    ordinal: int
    attempt: int
    message: str


@dataclass(frozen=True, slots=True)
class ListLostOutput(StreamRequest[LostOutput]):
    """Yield the selected tasks' attempts whose output was lost with a node."""

    query: TaskQuery
