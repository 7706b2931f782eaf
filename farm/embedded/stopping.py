"""The timeout for nodes that have been asked to stop."""

import time

from farm.errors import UnconfirmedError
from farm.model.records import NodeStatus
from farm.store import claims, head, specs
from farm.store.connection import StoreConnection

STOP_SECONDS = 30
"""The seconds that a node may take to stop, in addition to the grace period of its tasks."""


class StopTimeout:
    """Detect nodes that will never stop, for example because a process survives SIGKILL."""

    def __init__(self, connection: StoreConnection) -> None:
        self._connection = connection
        self._last_state: object = None
        self._changed_at = 0.0
        self._grace_seconds: float | None = None

    def check(self, stopping: list[NodeStatus]) -> None:
        """Raise UnconfirmedError if the nodes in `stopping` and their tasks have not changed in time."""
        now, state = time.monotonic(), [(node.name, node.pid, node.running) for node in stopping]
        if state != self._last_state:
            self._last_state, self._changed_at, self._grace_seconds = state, now, None
        if now - self._changed_at < STOP_SECONDS or not stopping:
            return
        if self._grace_seconds is None:
            self._grace_seconds = self._get_longest_grace(stopping)
        if now - self._changed_at >= STOP_SECONDS + self._grace_seconds:
            node = max(stopping, key=lambda node: len(node.running))
            others = f", nor have {len(stopping) - 1} more" * (len(stopping) > 1)
            if not node.running and (error := head.read_shipping_errors(self._connection).get(node.name)):
                raise UnconfirmedError(
                    f"node {node.name} has not stopped{others}, because it cannot ship its output: {error}. "
                    "It keeps trying until its --ship-timeout."
                )
            stuck_item = f"a task of job {node.running[0].job}" if node.running else "a claim"
            raise UnconfirmedError(
                f"node {node.name} has not stopped after {now - self._changed_at:.0f} s{others}: "
                f"{stuck_item} is stuck there. "
                f"Look for frozen processes on {node.host}, such as farm-runner, and kill them."
            )

    def _get_longest_grace(self, stopping: list[NodeStatus]) -> float:
        """Return the longest grace period of the nodes' tasks, plus the time limit in the case of a hook."""
        # A claim refers to the specification that it started with, which may be purged once it has expired.
        specifications = {
            (claim.spec, claim.kind != "task")
            for node in stopping
            for claim in claims.read_node_claims(self._connection, node.name).values()
            if any(task.job == claim.job for task in node.running)
        }
        limits = (
            (specs.load_step(self._connection, digest).terms, is_hook) for digest, is_hook in specifications
        )
        return max(
            (scheduling.grace + (scheduling.time or 0) * is_hook for scheduling, is_hook in limits), default=0
        )
