"""The request for what tasks printed."""

from dataclasses import dataclass

from farm.model.job.parent import ParentTask
from farm.model.records import Task
from farm.protocol.base import StreamRequest
from farm.protocol.query import TaskQuery


@dataclass(frozen=True, slots=True)
class OutputFile:
    """A `--stdout` or `--stderr` file on the client's host. The client reads it from `offset` to its end."""

    path: str
    offset: int
    error_if_missing: str | None
    """The error to report if the file does not exist, or None if the task may not have created it."""


@dataclass(frozen=True, slots=True)
class OutputItem:
    """Part of a task's output: `data`, a `file` to read, or an `error` that says why it is unavailable."""

    task: Task
    stream: str = ""
    data: bytes = b""
    file: OutputFile | None = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class ReadOutput(StreamRequest[OutputItem | None]):
    """Yield the selected tasks' output, one task after another.

    With `follow`, continue until all tasks are final or a canary fails, and yield None while there is none.
    """

    query: TaskQuery
    streams: tuple[str, ...] = ("stdout",)
    attempt: int | None = None
    """None selects each task's latest attempt."""
    follow: bool = False
    parent: ParentTask | None = None
