"""Requests for the table of results, which has a row for each task."""

from dataclasses import dataclass

from farm.model.result_values import Row
from farm.protocol.base import Request, StreamRequest
from farm.protocol.query import TaskQuery


@dataclass(frozen=True, slots=True)
class ResultLayout:
    """What is known about the table without reading any result."""

    parameters: list[str]
    """The columns that hold parameters."""
    step_selectors: dict[int, dict[str, str]]
    """The selector of each step, by job id and step name."""


@dataclass(frozen=True, slots=True)
class GetResultLayout(Request[ResultLayout]):
    """Return the layout of the selected tasks' table."""

    query: TaskQuery


@dataclass(frozen=True, slots=True)
class ListResultColumns(StreamRequest[str]):
    """List the columns that hold results, in the order of first occurrence. This reads every result."""

    query: TaskQuery


@dataclass(frozen=True, slots=True)
class ListResultRows(StreamRequest[Row]):
    """List the row of each selected task."""

    query: TaskQuery
