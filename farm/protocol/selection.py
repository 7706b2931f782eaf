"""Requests that turn selectors and names into job ids.

`user` is the owner whose jobs are searched: a name, `all` for everybody, or None for the principal.
"""

from dataclasses import dataclass, field
from datetime import datetime

from farm.protocol.base import Request
from farm.protocol.query import Filters, TaskQuery


@dataclass(frozen=True, slots=True)
class ResolveSelectors(Request[TaskQuery]):
    """Resolve selectors such as `12:align.1-9` or `sweep-*`. Each must match, or NotFoundError is raised."""

    selectors: list[str]
    user: str | None = None
    filters: Filters = field(default_factory=Filters)


@dataclass(frozen=True, slots=True)
class CheckParameters(Request[None]):
    """Raise NotFoundError if `query.filters.where` names a parameter that no selected step has."""

    query: TaskQuery


@dataclass(frozen=True, slots=True)
class FindJobs(Request[list[int]]):
    """List the ascending ids of a user's jobs, restricted to `names` unless that is empty.

    `live` omits the jobs that have ended. `since` keeps at least those that ended at or after that time.
    With `live`, the `ended_count` jobs that ended most recently are kept as well.
    """

    user: str | None = None
    names: tuple[str, ...] = ()
    live: bool = False
    since: datetime | None = None
    ended_count: int = 0


@dataclass(frozen=True, slots=True)
class ListJobNames(Request[dict[int, str]]):
    """Map the ids of a user's jobs to their names. The fields are as for `FindJobs`."""

    user: str | None = None
    live: bool = False
    since: datetime | None = None
