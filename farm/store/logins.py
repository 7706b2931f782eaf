"""Single-use tokens that sign users in to the monitor. Each user has at most one, stored as a digest."""

import os
import secrets
from hashlib import sha256

from farm.store.connection import StoreConnection


def write_login_url(connection: StoreConnection, url: str) -> None:
    """Record the monitor's sign-in URL."""
    connection.execute_command("SET", "farm:login_url", url)


def read_login_url(connection: StoreConnection) -> str | None:
    """Return the sign-in URL of the monitor that started last, if any has."""
    url = connection.execute_command("GET", "farm:login_url")
    return url and os.fsdecode(url)


def _hash_token(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()


def create_token(connection: StoreConnection, user: str, lifetime: int) -> str:
    """Return a new token for `user` that expires after `lifetime` seconds."""
    token = f"{os.fsencode(user).hex()}.{secrets.token_urlsafe()}"
    connection.execute_command("SET", _get_key(token), _hash_token(token), "EX", lifetime)
    return token


def _get_key(token: str) -> str:
    return f"farm:login_token:{token.partition('.')[0]}"


def redeem_token(connection: StoreConnection, token: str) -> str | None:
    """Delete `token` and return its user, or return None if it is not valid."""
    key = _get_key(token)
    if not secrets.compare_digest(connection.execute_command("GET", key) or b"", _hash_token(token)):
        return None
    is_first_use = connection.execute_command("DEL", key)
    return os.fsdecode(bytes.fromhex(token.partition(".")[0])) if is_first_use else None
