"""Authentication: from a socket's peer to a `Principal`."""

import grp
import os
import pwd
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress

from farm.errors import PermissionDeniedError, RefusedError
from farm.model.accounts import find_uid
from farm.service.access import Principal
from farm.store.connection import StoreConnection

_PEER_CREDENTIALS = struct.Struct("iII")


def read_peer_uid(peer: socket.socket) -> int:
    """Return the effective uid of the process that connected, as the kernel recorded it."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    return int(_PEER_CREDENTIALS.unpack(credentials)[1])


def _is_member(account: pwd.struct_passwd, group: str) -> bool:
    with suppress(KeyError):
        return grp.getgrnam(group).gr_gid in os.getgrouplist(account.pw_name, account.pw_gid)
    return False


def _find_principal(uid: int, admins: Iterable[str]) -> Principal:
    try:
        account = pwd.getpwuid(uid)
    except KeyError:
        raise PermissionDeniedError(f"permission denied: uid {uid} has no account on this host") from None
    is_admin = uid == 0 or any(
        _is_member(account, entry[1:]) if entry.startswith("@") else entry == account.pw_name
        for entry in admins
    )
    return Principal(account.pw_name, uid, is_admin)


def authenticate_user(connection: StoreConnection, uid: int, requested_user: str) -> Principal:
    """Return the principal for the peer `uid`, or for `requested_user` if the peer is an administrator."""
    # The configuration is read for each request, so that removing an administrator takes effect at once.
    connection.refresh()
    if not connection.is_shared:
        raise RefusedError("the store is no longer that of a shared farm: run `farm up --shared` as root")
    admins = (connection.config or {}).get("admins", ())
    peer = _find_principal(uid, admins)
    if requested_user in ("", peer.name):
        return peer
    if not peer.is_admin:
        raise PermissionDeniedError(
            f"permission denied: only an administrator can act as another user, and {peer.name} is not one"
        )
    if (requested_uid := find_uid(requested_user)) is None:
        raise PermissionDeniedError(f"permission denied: this host has no user {requested_user!r}")
    return _find_principal(requested_uid, admins)._replace(actor=peer.name)
