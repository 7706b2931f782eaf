"""Who sends a request, and who may send it."""

from enum import Enum, auto
from typing import NamedTuple

lazy from farm.store.jobs import JobState

HIDDEN = "(hidden)"
"""Replaces a command or path of another user's job."""


class Principal(NamedTuple):
    """The user on whose behalf a request is handled. The transport supplies it, never the request."""

    name: str
    uid: int | None = None
    """The uid that the kernel reported for the socket's peer. None for an in-process client."""
    is_admin: bool = False
    """True also for every in-process client, since the store's URL grants all privileges."""
    actor: str | None = None
    """The administrator who sent the request on behalf of the user `name`, if any."""

    def can_access(self, job: JobState) -> bool:
        """Return True if the principal may change `job` and read its private data."""
        return self.is_admin or (job.status.owner == self.name and job.uid == self.uid)


class Access(Enum):
    """Who may send a request type."""

    ANYONE = auto()
    """Every user. `redaction.py` removes private data from task records, and the handler omits any other."""
    OWNER = auto()
    """The owner of every job that the request names (see `authorization.py`), and administrators."""
    ADMIN = auto()
