"""The request with which `--skip-done` learns which files the client must check."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from farm.protocol.base import Request
from farm.protocol.submission import Submission


class ReuseCandidate(NamedTuple):
    """A successful attempt that can replace a new task if its files are unchanged. Times are microseconds."""

    ordinal: int
    """The ordinal of the new task."""
    job_id: int
    claimed: int
    start: int
    end: int
    files: Sequence[Sequence[int]]
    """The fields of a `FileRecord` for each path that existed when the attempt ended."""


@dataclass(frozen=True, slots=True)
class StepCandidates:
    """The candidates of one step, and what its earlier attempts show about paths, by path hash."""

    candidates: list[ReuseCandidate]
    created_paths: frozenset[int]
    """Paths that an attempt created."""
    output_paths: frozenset[int]
    """Paths that the command is known to write."""
    shared_paths: frozenset[int]
    """Paths that several tasks wrote."""
    job_intervals: list[tuple[float, float]]
    """The start and end of each earlier job, in microseconds."""


@dataclass(frozen=True, slots=True)
class FindReuseCandidates(Request[list[StepCandidates]]):
    """Find each step's candidates among the principal's jobs of the same name, ignoring `file_checks`."""

    submission: Submission
