"""`TaskQuery`: the set of tasks that a request applies to."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from farm.model.sweep.indices import IndexSet

_NO_MATCH = frozenset({"\0"})
"""A filter that no task passes. The empty set cannot express this, because it disables the filter."""


@dataclass(frozen=True, slots=True)
class JobPart:
    """Some tasks of a job. A field that is None does not restrict them."""

    step: str | None = None
    indices: IndexSet | None = None
    ordinal: int | None = None
    """The zero-based position of one task in its step. Unlike an index, it is unique within the step."""

    @property
    def is_whole_step(self) -> bool:
        """True if the part includes every task of the steps that it selects."""
        return self.indices is None and self.ordinal is None


WHOLE_JOB = JobPart()
type JobParts = dict[int, list[JobPart]]


def _intersect_filters(first: frozenset[str], second: frozenset[str]) -> frozenset[str]:
    return (first & second or _NO_MATCH) if first and second else first or second


@dataclass(frozen=True, slots=True)
class Filters:
    """Conditions on tasks. An empty field imposes no condition."""

    where: dict[str, list[list[str]]] = field(default_factory=dict)
    """Lists of accepted values by parameter name. A task's value must be in every list of its parameter."""
    states: frozenset[str] = frozenset()
    reasons: frozenset[str] = frozenset()
    nodes: frozenset[str] = frozenset()
    causes: frozenset[str] = frozenset()

    def __and__(self, other: Filters) -> Filters:
        """Return the filters that accept the tasks that both operands accept."""
        names = {**self.where, **other.where}
        return Filters(
            {name: [*self.where.get(name, ()), *other.where.get(name, ())] for name in names},
            _intersect_filters(self.states, other.states),
            _intersect_filters(self.reasons, other.reasons),
            _intersect_filters(self.nodes, other.nodes),
            _intersect_filters(self.causes, other.causes),
        )

    @property
    def need_attempts(self) -> bool:
        """True if evaluating the filters requires the tasks' attempt records."""
        return bool(self.reasons or self.nodes or self.causes)

    @property
    def depend_on_state(self) -> bool:
        """True if the set of accepted tasks can change while the tasks run."""
        return bool(self.states) or self.need_attempts


@dataclass(frozen=True, slots=True)
class TaskQuery:
    """Parts of jobs by job id, in ascending order, and filters that each request evaluates again."""

    job_parts: JobParts
    filters: Filters = field(default_factory=Filters)

    @classmethod
    def from_job_ids(cls, job_ids: Iterable[int]) -> TaskQuery:
        """Return the query for all tasks of the given jobs."""
        return cls({job_id: [WHOLE_JOB] for job_id in sorted(job_ids)})

    @property
    def is_whole_jobs(self) -> bool:
        """True if the query selects every task of each of its jobs."""
        return self.filters == Filters() and all(WHOLE_JOB in parts for parts in self.job_parts.values())
