"""Rewriting Redis's persistence files, so that deleted keys leave the disk."""

import time
from typing import Any

import redis

from farm.errors import RefusedError
from farm.store.connection import StoreConnection

_POLL_SECONDS = 0.02
_ACTIVITY_FIELDS = ("aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress")


def compact_files(connection: StoreConnection) -> None:
    """Rewrite the append-only file and the RDB snapshot, where Redis keeps them, and wait for completion."""
    try:
        if _wait_until_idle(connection)["aof_enabled"]:
            _run_in_background(connection, "BGREWRITEAOF", "aof_last_bgrewrite_status")
        if connection.run_with_retries(lambda: connection.redis.config_get("save")).get("save"):
            _run_in_background(connection, "BGSAVE", "rdb_last_bgsave_status")
    except redis.ResponseError as error:
        raise RefusedError(f"Redis replied: {error}") from None


def _run_in_background(connection: StoreConnection, command: str, status_field: str) -> None:
    while True:
        try:
            connection.execute_command(command)
            break
        except redis.ResponseError:
            # A child that another client started may have forked before the deletion, so it does not count.
            if not any(map(connection.execute_command("INFO", "persistence").get, _ACTIVITY_FIELDS)):
                raise
            _wait_until_idle(connection)
    if _wait_until_idle(connection)[status_field] != "ok":
        raise RefusedError(f"{command} failed, and Redis's log has the cause")


def _wait_until_idle(connection: StoreConnection) -> dict[str, Any]:
    """Return the `persistence` section of INFO once Redis has no child process that writes a file."""
    while True:
        info: dict[str, Any] = connection.execute_command("INFO", "persistence")
        if not any(map(info.get, _ACTIVITY_FIELDS)):
            return info
        time.sleep(_POLL_SECONDS)
