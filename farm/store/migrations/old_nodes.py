"""Detecting and stopping the nodes that run tasks on a store of an older format."""

import time
from typing import NoReturn

from farm.errors import TasksRunningError
from farm.store.connection import StoreConnection
from farm.store.migrations.base import Migration, execute_command, run_script
from farm.store.packing import unpack

_SILENCE_SECONDS = 10
_POLL_SECONDS = 0.1


def wait_until_idle(connection: StoreConnection, migration: Migration, *, drain: bool) -> dict[str, int]:
    """Return once every node that holds claims is dead, with the last heartbeat of each by name.

    A node is dead after 10 s without a heartbeat while the store was up, like the nodes in a restored backup.
    Its claims are kept and expire with their lease. A live node with claims raises TasksRunningError, unless
    `drain` is set: then all nodes are told to stop, and their tasks are waited for.
    """
    heartbeats: dict[str, int] = {}
    deadlines: dict[str, float] = {}
    while True:
        if drain:
            run_script(connection, "stop_nodes", format=migration.source_format)
        previous, heartbeats = heartbeats, _read_busy_nodes(connection, migration)
        for name, heartbeat in heartbeats.items():
            if heartbeat != previous.get(name):
                if name in deadlines and not drain:
                    _raise_tasks_running(name)
                deadlines[name] = (
                    time.monotonic() + _SILENCE_SECONDS - _measure_silence(connection, heartbeat)
                )
        if all(time.monotonic() >= deadlines[name] for name in heartbeats):
            return heartbeats
        time.sleep(_POLL_SECONDS)


def _read_busy_nodes(connection: StoreConnection, migration: Migration) -> dict[str, int]:
    """Return the last heartbeat of each node with claims, or nothing if another process has set the fence."""
    nodes = execute_command(connection, "HVALS", "farm:nodes")
    if float(execute_command(connection, "HGET", "farm:meta", "format")) != migration.source_format:
        return {}
    return {
        node["name"]: node[migration.heartbeat_field]
        for node in map(unpack, nodes)
        if node[migration.claim_count_field]
    }


def _measure_silence(connection: StoreConnection, heartbeat: int) -> float:
    """Return the seconds for which the store has been up since `heartbeat`, a time in milliseconds."""
    info = execute_command(connection, "INFO", "server")
    elapsed = info["server_time_usec"] / 1e6 - heartbeat / 1000
    return float(max(0, min(elapsed, info["uptime_in_seconds"])))


def _raise_tasks_running(node: str) -> NoReturn:
    raise TasksRunningError(
        f"node {node} is running tasks with an older version of farm, so the store cannot be migrated yet."
        " Run `farm migrate --drain`, which starts no more tasks and waits for the running ones."
        " To requeue them instead, send SIGTERM to the node, or run `farm down --now` for the embedded farm."
    )
