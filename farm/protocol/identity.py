"""Requests for the caller's identity, and for signing in to a shared farm's monitor."""

from dataclasses import dataclass

from farm.model.quotas import QuotaStatus
from farm.protocol.base import Request

LOGIN_SECONDS = 120
"""How long a sign-in link is valid."""


@dataclass(frozen=True, slots=True)
class Identity:
    """The principal. `uid` is None for a client that has the store's URL."""

    user: str
    uid: int | None
    is_admin: bool
    is_shared: bool
    """Whether the farm is a shared one."""
    quota_status: QuotaStatus


@dataclass(frozen=True, slots=True)
class GetIdentity(Request[Identity]):
    """Return the principal."""


@dataclass(frozen=True, slots=True)
class RegisterMonitor(Request[None]):
    """Record the URL to which sign-in links append their token."""

    login_url: str


@dataclass(frozen=True, slots=True)
class CreateLoginLink(Request[str]):
    """Return a link that signs the principal in to the monitor, and invalidate the principal's last one."""


@dataclass(frozen=True, slots=True)
class RedeemLoginToken(Request[str | None]):
    """Invalidate a link's token and return its user, or None if the token is unknown or has expired."""

    token: str
