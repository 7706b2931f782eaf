"""Requests for the audit log."""

from dataclasses import dataclass
from datetime import datetime

from farm.protocol.base import Request, StreamRequest


@dataclass(frozen=True, slots=True)
class AuditEntry:
    """A change that a user made. `jobs` all belong to `owner`, and are empty for a change of the farm."""

    at: datetime
    user: str
    actor: str | None
    """The administrator or monitor account that acted on behalf of `user`, if any."""
    action: str
    owner: str | None
    jobs: list[int]
    detail: str


@dataclass(frozen=True, slots=True)
class ListAuditEntries(StreamRequest[AuditEntry]):
    """List the entries, oldest first, restricted to `job_ids` unless that is None.

    A user who is not an administrator gets only the entries about the user's own jobs.
    """

    job_ids: list[int] | None = None


@dataclass(frozen=True, slots=True)
class GetCancellation(Request[str | None]):
    """Describe who last cancelled tasks of a job, and when."""

    job_id: int
