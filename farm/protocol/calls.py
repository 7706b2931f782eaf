"""The requests of `farm.Executor`. Functions, arguments and results are pickles that the service never loads.

An Executor first submits a job whose one step has no tasks, and then adds a task for each call. Its requests
raise NotFoundError if the job was purged, or if its id now belongs to another job.
"""

from dataclasses import dataclass

from farm.errors import RefusedError
from farm.model.calls import Payload, ResultPosition
from farm.model.job.parent import ParentTask
from farm.model.records import Task
from farm.protocol.base import Request


class JobClosedError(RefusedError):
    """The job accepts no more calls, because it was cancelled or has stopped after failures."""

    error_code = "job_closed"


class JobCancelledError(JobClosedError):
    """The job accepts no more calls, because it was cancelled."""

    error_code = "job_cancelled"


class CallsDeferredError(RefusedError):
    """The store has no room for the calls now. It may accept them once earlier calls are released."""

    error_code = "calls_deferred"


@dataclass(frozen=True, slots=True)
class CallJob:
    """The job of an Executor. `token` distinguishes it from a later job with the same id."""

    job_id: int
    token: str


@dataclass(frozen=True, slots=True)
class AddCalls(Request[None]):
    """Append one task per payload. Repeating the request has no effect.

    It raises JobClosedError or CallsDeferredError.
    """

    job: CallJob
    first_ordinal: int
    payloads: list[Payload]
    shared_values: dict[str, bytes]
    """The functions by digest, and the initializer, that the calls need and the store does not have yet."""


@dataclass(frozen=True, slots=True)
class RenewSubmitter(Request[float]):
    """Renew the submitter's lease, delete data that it no longer needs, and return the lease in seconds."""

    job: CallJob
    released_fields: list[str]
    """The fields of finished calls (see `get_field_names`) and the names of unused shared values."""
    collected_position: ResultPosition
    """The results up to this position are deleted."""
    accepts_calls: bool = True
    """False means that no more calls will be added, so that the job can end."""
    is_finished: bool = False
    """True deletes all calls and results."""


@dataclass(frozen=True, slots=True)
class WithdrawCalls(Request[None]):
    """Cancel those of the calls that have never started and that no runner has claimed."""

    job: CallJob
    ordinals: list[int]
    retry: bool = True
    """False raises UnreachableError at once if the store does not respond."""


@dataclass(frozen=True, slots=True)
class CallResults:
    """Results by ordinal, and the position from which to continue reading."""

    position: ResultPosition
    results: dict[int, bytes]
    """A pickle, or else `INITIALIZER_FAILED` or an empty value: the task's record then gives the reason."""


@dataclass(frozen=True, slots=True)
class ReadCallResults(Request[CallResults]):
    """Read the results that follow `position`, waiting up to `timeout` seconds for the first."""

    job: CallJob
    position: ResultPosition
    timeout: float = 0
    parent: ParentTask | None = None


@dataclass(frozen=True, slots=True)
class FindCalls(Request[list[Task]]):
    """Return the records of those of the calls that are in one of `states`. Unknown ordinals are ignored."""

    job_id: int
    ordinals: list[int]
    """In ascending order."""
    states: frozenset[str]
    retry: bool = True
    """False raises UnreachableError at once if the store does not respond."""
