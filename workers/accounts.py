"""The Unix account under which a shared farm's node runs a job, and reading a file as that account."""

import os
import pwd
import subprocess
from typing import NamedTuple

from farm.errors import UnreachableError
lazy from farm.store import settings
lazy from farm.store.connection import StoreConnection

_MIN_USER_UID, _NOBODY_UID = 1000, 65534
_READ_TIMEOUT_SECONDS = 8


class AccountError(Exception):
    """This node cannot run tasks as an account. The message completes a sentence about the node."""


class Account(NamedTuple):
    """A user's credentials according to this host's user database."""

    name: str
    uid: int
    gid: int
    groups: list[int]


def resolve_account(connection: StoreConnection, name: str, uid: int) -> Account:
    """Return the account `name`, or raise AccountError unless it exists with `uid` and can be assumed."""
    try:
        entry = pwd.getpwnam(name)
    except KeyError, ValueError:
        raise AccountError(f"has no account named {name}") from None
    if entry.pw_uid != uid:
        raise AccountError(f"has uid {entry.pw_uid} for {name}, who submitted with uid {uid}")
    if entry.pw_uid < _MIN_USER_UID or entry.pw_uid == _NOBODY_UID:
        connection.refresh()
        if name not in settings.get_cached_config(connection)[1].system_accounts:
            raise AccountError(f"runs no task as the system account {name} unless `system_accounts` lists it")
    return Account(name, entry.pw_uid, entry.pw_gid, os.getgrouplist(name, entry.pw_gid))


def drop_privileges(account: Account) -> None:
    """Irreversibly give this process the groups, gid and uid of `account`."""
    os.setgroups(account.groups)
    os.setresgid(account.gid, account.gid, account.gid)
    os.setresuid(account.uid, account.uid, account.uid)


def read_block_as(
    connection: StoreConnection, owner: tuple[str, int] | None, path: str, offset: int, length: int
) -> bytes | None:
    """Return a block of `path`, or None unless `owner`, a name and a uid, can read the file.

    Raise UnreachableError after a timeout or a failed fork, since None would end the output early.
    """
    if owner is None:
        return None
    flags = "iflag=skip_bytes,count_bytes,nonblock,noctty"
    try:
        account = resolve_account(connection, *owner)
        result = subprocess.run(
            ["/bin/dd", f"if={path}", f"skip={offset}", f"count={length}", "bs=1M", flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={},
            user=account.uid,
            group=account.gid,
            extra_groups=account.groups,
            start_new_session=True,
            timeout=_READ_TIMEOUT_SECONDS,
        )
    except AccountError, ValueError:
        return None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnreachableError(f"cannot read {path}: {error}") from None
    return None if result.returncode else result.stdout
