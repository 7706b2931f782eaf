"""Decides whether an attempt's output was lost with its node."""

import time

from farm.model.records import Attempt
from farm.store import nodes
from farm.store.connection import StoreConnection
from farm.store.logs import NodeFiles
lazy from farm.store.schema.messages import NodeWithClaims

_CACHE_SECONDS = 1


class LossDetector:
    """Compares attempts' records with what the head has, without waiting for any node."""

    def __init__(self, connection: StoreConnection, files: NodeFiles) -> None:
        self._connection, self._files = connection, files
        self._nodes: dict[str, tuple[float, list[NodeWithClaims]]] = {}

    def _read_node(self, name: str) -> NodeWithClaims | None:
        if self._nodes.get(name, (0, []))[0] < time.monotonic():
            self._nodes[name] = (
                time.monotonic() + _CACHE_SECONDS,
                nodes.read_node_records(self._connection, name),
            )
        return next(iter(self._nodes[name][1]), None)

    def describe_loss(self, attempt: Attempt) -> str | None:
        """Return why the output of `attempt` is lost, or None if it is stored or its node is alive."""
        location, name = attempt.log, attempt.node
        if location is None or location.end == location.start:
            return None
        node = self._read_node(name)
        is_replaced = node is not None and node.get("replaced_at", 0) > attempt.claimed_at.timestamp() * 1000
        is_removed = node is None or node["state"] == "removed"
        if node and not is_replaced and nodes.get_node_state(node) not in ("stopped", "silent"):
            return None
        if location.end is None:
            # The attempt's end was never reported, so only the node's own log can be known to be complete.
            if self._files.shares_directory(name) and not is_replaced:
                return None
            self._files.has_log_through(name, location, 1)
        elif self._files.has_log_through(name, location, location.end):
            return None
        if self._files.head.error and not (location.end is None and is_replaced):
            return None
        subject = "the output" if location.end is not None else "any further output"
        if is_replaced or is_removed:
            fate = "replaced by a node with another disk" if is_replaced else "removed"
            return f"{subject} is lost: node {name} was {fate} before it had shipped the output to the head"
        if not self._files.head.is_connected:
            return None
        return (
            f"{subject} is lost unless node {name} returns: it does not answer, and has not shipped"
            " the output to the head"
        )
