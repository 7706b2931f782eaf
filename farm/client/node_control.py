"""Commands for the nodes of a host range. All names are checked before any node is changed."""

import time
from collections.abc import Callable
from typing import Literal

from farm.client.transport import Transport
from farm.errors import NotFoundError, RefusedError, UnconfirmedError
from farm.model.hosts import expand_hosts
from farm.model.records import NodeStatus
from farm.model.units import parse_time
from farm.model.values import format_names, prefix_errors
from farm.protocol.nodes import ListNodes, SetNodeState, StopNode

_POLL_SECONDS = 0.1
_RESTART_TIMEOUT = 60


def _resolve_names(transport: Transport, hosts: str) -> list[str]:
    names = expand_hosts(hosts)
    if len(names) > 1:
        known_names = {node.name for node in transport.send(ListNodes())}
        if unknown := [repr(name) for name in names if name not in known_names]:
            raise NotFoundError(f"there is no node named {format_names(unknown)}: `farm nodes` lists them")
    return names


def _wait_for_nodes(transport: Transport, names: list[str], is_ready: Callable[[NodeStatus], bool]) -> None:
    pending = set(names)
    while pending := {
        node.name for node in transport.send(ListNodes()) if node.name in pending and not is_ready(node)
    }:
        time.sleep(_POLL_SECONDS)


def set_node_states(
    transport: Transport, hosts: str, action: Literal["resume", "restart", "remove"]
) -> list[str]:
    """Apply `action` to the nodes, and return their names."""
    names = _resolve_names(transport, hosts)
    for name in names:
        transport.send(SetNodeState(name, action))
    return names


def _is_drained_and_idle(node: NodeStatus) -> bool:
    if node.state == "silent" and node.running:
        raise UnconfirmedError(f"node {node.name} is silent, so its tasks may still be running")
    if node.reason is None and node.maintenance_at is None:
        raise RefusedError(f"node {node.name} was resumed before it became idle")
    # Only a node's own heartbeat starts its window, and a stopped or silent node sends none.
    is_due = node.maintenance_at is not None and node.maintenance_at.timestamp() <= time.time()
    return (node.reason is not None or is_due) and not node.running


def drain_nodes(
    transport: Transport, hosts: str, reason: str | None, at: object, until: object, *, wait: bool
) -> None:
    """Drain the nodes now or from `at`. A time of day in `until` is its first occurrence after `at`."""
    with prefix_errors("--at"):
        start_at = None if at is None else parse_time(at)
    with prefix_errors("--until"):
        end_at = None if until is None else parse_time(until, start_at)
    names = _resolve_names(transport, hosts)
    for name in names:
        transport.send(SetNodeState(name, "drain", reason, start_at, end_at))
    if wait:
        _wait_for_nodes(transport, names, _is_drained_and_idle)


def restart_nodes(transport: Transport, hosts: str, *, wait: bool) -> None:
    """Restart the nodes. With `wait`, return once each is consuming again."""
    names = set_node_states(transport, hosts, "restart")
    deadline = time.monotonic() + _RESTART_TIMEOUT

    def has_restarted(node: NodeStatus) -> bool:
        if not node.restarting and node.state in ("up", "drained"):
            return True
        if time.monotonic() > deadline:
            raise UnconfirmedError(
                f"node {node.name} has not restarted after {_RESTART_TIMEOUT} s; see its log on {node.host}"
            )
        return False

    if wait:
        _wait_for_nodes(transport, names, has_restarted)


def stop_nodes(transport: Transport, hosts: str, *, now: bool, wait: bool) -> None:
    """Stop the nodes. All of them stop starting tasks before the wait for any begins."""
    names = _resolve_names(transport, hosts)
    for name in names if len(names) > 1 or not wait else ():
        transport.send(StopNode(name, now, wait=False))
    for name in names if wait else ():
        transport.send(StopNode(name, now, wait=True))
