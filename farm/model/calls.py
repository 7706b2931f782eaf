"""The data of Python calls that the Executor, the store and the runners share."""

from typing import NamedTuple

from farm.errors import FarmError
lazy from farm.model.records import Task

INITIALIZER = "initializer"
"""The name of the pickled initializer among a job's shared values. Functions are named by their digests."""
INITIALIZER_FAILED = b"!initializer_failed"
"""The error code that replaces the result of a call whose interpreter failed to run the initializer."""
MAX_CALLS_PER_REQUEST = 2000
"""The maximum number of calls or field names per script call. Lua passes at most 8,000 command arguments."""
MAX_INLINE_ARGUMENT_BYTES = 4096
"""Larger arguments are stored in a field of their own, so that reading a whole claim's calls stays cheap."""


class ResultPosition(NamedTuple):
    """A position in a job's result stream: the last entry id read, and the total result bytes up to it."""

    entry: str
    size: int


START = ResultPosition("0-0", 0)


class Payload(NamedTuple):
    """One call: the digest of its function, and its pickled arguments."""

    function: str
    arguments: bytes


def get_arguments_field_name(ordinal: int) -> str:
    """Return the name of the field that holds a call's arguments if they are not inline."""
    return f"{ordinal}+"


def get_field_names(ordinal: int, payload: Payload) -> tuple[str, ...]:
    """Return the names of the fields that the store uses for a call."""
    if len(payload.arguments) <= MAX_INLINE_ARGUMENT_BYTES:
        return (str(ordinal),)
    return str(ordinal), get_arguments_field_name(ordinal)


class CallError(FarmError):
    """A Python call ended without returning or raising. `task` is its record, or None."""

    error_code = "call_failed"
    exit_code = 1

    def __init__(self, message: str, task: Task | None = None) -> None:
        super().__init__(message)
        self.task = task
