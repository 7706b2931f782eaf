"""Handlers of `farm.protocol.identity`."""

from farm.errors import RefusedError
from farm.protocol.identity import (
    LOGIN_SECONDS,
    CreateLoginLink,
    GetIdentity,
    Identity,
    RedeemLoginToken,
    RegisterMonitor,
)
from farm.service.dispatch import Access, Principal, handles
from farm.store.connection import StoreConnection
from farm.store.quotas import read_quota_status
lazy from farm.store import logins


@handles(GetIdentity, Access.ANYONE)
def get_identity(connection: StoreConnection, principal: Principal, request: GetIdentity) -> Identity:
    quota_status = read_quota_status(connection, principal.name)
    return Identity(principal.name, principal.uid, principal.is_admin, connection.is_shared, quota_status)


@handles(RegisterMonitor, Access.ADMIN)
def register_monitor(connection: StoreConnection, principal: Principal, request: RegisterMonitor) -> None:
    logins.write_login_url(connection, request.login_url)


@handles(CreateLoginLink, Access.ANYONE)
def create_login_link(connection: StoreConnection, principal: Principal, request: CreateLoginLink) -> str:
    if (login_url := logins.read_login_url(connection)) is None:
        raise RefusedError("this farm has no shared monitor: root starts it with `farm monitor`")
    return f"{login_url}?token={logins.create_token(connection, principal.name, LOGIN_SECONDS)}"


@handles(RedeemLoginToken, Access.ADMIN)
def redeem_login_token(
    connection: StoreConnection, principal: Principal, request: RedeemLoginToken
) -> str | None:
    return logins.redeem_token(connection, request.token)
