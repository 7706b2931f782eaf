"""Handlers of `farm.protocol.nodes`."""

import time

from farm.errors import InputError, RefusedError, UnconfirmedError
from farm.model.records import NodeStatus
from farm.protocol.nodes import ListNodes, SetNodeState, StopNode
from farm.service.dispatch import Access, Principal, handles
from farm.store import nodes
from farm.store.connection import StoreConnection
lazy from farm.embedded.stopping import StopTimeout
lazy from farm.service.audit import record_action

_STOP_POLL_SECONDS = 0.02


@handles(ListNodes, Access.ANYONE)
def list_nodes(connection: StoreConnection, principal: Principal, request: ListNodes) -> list[NodeStatus]:
    return nodes.read_nodes(connection)


@handles(SetNodeState, Access.ADMIN)
def set_node_state(connection: StoreConnection, principal: Principal, request: SetNodeState) -> None:
    reason = (request.reason or f"drained by {principal.name}") if request.action == "drain" else None
    name, start_at, end_at = request.name, request.start_at, request.end_at
    is_scheduled = request.action == "drain" and bool(start_at or end_at)
    if end_at and end_at <= max(start_at or 0, time.time()):
        raise InputError("--until must be in the future, and later than --at")
    for node in nodes.read_nodes(connection, name) if request.action == "restart" else ():
        if node.state in ("stopping", "stopped", "silent"):
            raise RefusedError(
                f"node {name} is {node.state}, so it cannot restart; use `farm node start` there"
            )
    action = "schedule" if is_scheduled else request.action
    nodes.set_node_state(connection, name, action, reason, start_at=start_at, end_at=end_at)
    bounds = (("from", start_at), ("until", end_at))
    window = "".join(
        f" {word} {time.strftime('%Y-%m-%d %H:%M', time.localtime(at))}" for word, at in bounds if at
    )
    record_action(connection, principal, request.action, f"node {name}{window}")


@handles(StopNode, Access.ADMIN)
def stop_node(connection: StoreConnection, principal: Principal, request: StopNode) -> None:
    name = request.name
    nodes.set_node_state(connection, name, "evict" if request.now else "stop")
    record_action(connection, principal, "stop", f"node {name}")
    timeout = StopTimeout(connection)
    while request.wait and (node := nodes.read_nodes(connection, name)[0]).state in ("stopping", "silent"):
        if node.state == "silent":
            raise UnconfirmedError(f"node {name} is silent: if it is dead, `farm node remove {name}`")
        if request.now:
            timeout.check([node])
        time.sleep(_STOP_POLL_SECONDS)
