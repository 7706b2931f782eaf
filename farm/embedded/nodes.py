"""Start a node on this machine, in the foreground or as a daemon, and stop all nodes of a farm."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
import time
from typing import NoReturn

from farm.embedded.background import (
    build_daemon_environment,
    build_module_command,
    read_last_log_line,
    start_daemon,
)
from farm.embedded.daemon import exec_clean
from farm.embedded.processes import Process
from farm.embedded.settings import get_host_home
from farm.errors import RefusedError
lazy from farm.embedded.stopping import StopTimeout
lazy from farm.model.node import NodeOptions
lazy from farm.model.records import NodeStatus
lazy from farm.store.connection import StoreConnection
lazy from farm.store.nodes import read_nodes, set_node_state

START_SECONDS = 60
NODE_POLL_SECONDS = 0.02
READY_STATES = ("up", "drained")
"""The states of a node that has finished starting. A drain persists across restarts."""
_INACTIVE_STATES = ("stopped", "silent")


def run_node(url: str, options: NodeOptions) -> NoReturn:
    """Replace this process with a node of the farm at `url`."""
    require_linux()
    sys.stdout.flush()
    sys.stderr.flush()
    exec_clean(_build_node_command(options), _build_node_environment(url))


def detach_node(url: str, options: NodeOptions) -> int:
    """Start a node in the background, and return its pid once it is ready."""
    require_linux()
    with connect(url) as connection:
        # Check the connection here, because a daemon cannot return an exit code to the caller.
        read_nodes(connection)
        log = get_host_home() / f"node-{options.name or os.uname().nodename}.log"
        process = Process.from_pid(
            start_daemon(_build_node_command(options), _build_node_environment(url), log)
        )
        deadline = time.monotonic() + START_SECONDS
        while not ((status := find_node_status(connection, process)) and status.state in READY_STATES):
            if not process.alive:
                raise RefusedError(read_last_log_line(log))
            if time.monotonic() > deadline:
                process.stop(signal.SIGTERM, 10)
                raise RefusedError(f"the node was not up after {START_SECONDS} s and was stopped. See {log}.")
            time.sleep(NODE_POLL_SECONDS)
    return process.pid


def find_node_status(connection: StoreConnection, process: Process) -> NodeStatus | None:
    """Return the status of the node that runs as `process`, or None if it has not registered."""
    identity = (os.uname().nodename, process.pid)
    found = (
        node
        for node in read_nodes(connection)
        if (node.host, node.pid) == identity and node.state != "stopped"
    )
    return next(found, None)


def stop_all_nodes(url: str, mode: str | None) -> None:
    """Stop all live nodes and wait for them. Only `mode` "drain" waits without a timeout."""
    with connect(url) as connection:
        live = [node for node in read_nodes(connection) if node.state not in _INACTIVE_STATES]
        if mode is None and (busy := [node.name for node in live if node.running]):
            location = busy[0] if len(busy) == 1 else f"{len(busy)} nodes"
            raise RefusedError(
                f"tasks are running on {location}. "
                "Use `farm down --drain` to wait for them, or `farm down --now` to requeue them."
            )
        notified: set[tuple[str, int]] = set()
        stop_timeout = StopTimeout(connection)
        while live:
            if mode != "drain":
                stop_timeout.check(live)
            for node in live:
                # A node that has restarted has a new pid, and needs the request again.
                if (node.name, node.pid) not in notified:
                    set_node_state(connection, node.name, "evict" if mode == "now" else "stop")
                    notified.add((node.name, node.pid))
            time.sleep(NODE_POLL_SECONDS * len(live))
            live = [node for node in read_nodes(connection) if node.state not in _INACTIVE_STATES]


def connect(url: str) -> contextlib.closing[StoreConnection]:
    """Return a context manager for a connection to `url`. Only this call imports redis-py."""
    return contextlib.closing(StoreConnection(url))


def require_linux() -> None:
    """Raise RefusedError except on Linux, the only system where a node can find all of a task's processes."""
    if sys.platform != "linux":
        raise RefusedError("a farm and its nodes run only on Linux. Set FARM_URL to use one from here.")


def _build_node_command(options: NodeOptions) -> list[str]:
    return build_module_command("workers", json.dumps(dataclasses.asdict(options), default=str))


def _build_node_environment(url: str) -> dict[str, str]:
    # The URL contains the password, so it is passed in the environment, not on the command line.
    return {**build_daemon_environment(), "FARM_URL": url}
