"""The control messages that a node receives on its Pub/Sub channel."""

from typing import Literal, NotRequired, TypedDict


class FileRange(TypedDict):
    """A block of a file on a node. `account` is the name and uid with which a shared farm's node reads it."""

    path: str
    offset: int
    length: NotRequired[int]
    account: NotRequired[tuple[str, int] | None]


class ReadMessage(FileRange):
    """Requests that the block be published on the channel `reply`, prefixed with the request's `number`."""

    type: Literal["read"]
    reply: str
    number: str


class RecallMessage(TypedDict):
    """Requests that `runner` renew its lease now, because its claim has changed."""

    type: Literal["recall"]
    runner: str


class WakeupMessage(TypedDict):
    """Requests an immediate `heartbeat`, or reports that the node may have `missed` messages."""

    type: Literal["heartbeat", "missed"]


type ControlMessage = ReadMessage | RecallMessage | WakeupMessage
