"""Why a step is not starting tasks, according to the same Lua rules that decide a claim."""

from dataclasses import dataclass
from datetime import datetime

from farm.store import nodes
from farm.store.connection import StoreConnection
from farm.store.packing import to_datetime
from farm.store.schema import functions
lazy from farm.store.schema.messages import Competitor


@dataclass(frozen=True)
class NodeDecision:
    """Why one node is not starting the step. `reason` is a code from the placement rules in Lua."""

    node: str
    state: str
    drained: str | None
    eligible: bool
    """Whether the node could run the step at all."""
    reason: str
    detail: str | None
    capacity: dict[str, int]
    free: dict[str, int]
    reserved_for: str | None
    maintenance_at: datetime | None


@dataclass(frozen=True)
class PlacementDecision:
    """Why a step starts no task.

    `limit` is a farm-wide reason: `owner_limit`, `quota`, `quota_waiter` or `farm_busy` with a `detail`,
    `result_buffer_full` if too many call results are uncollected, or `submitter_silent` if their submitter
    is also silent.
    """

    running: int
    limit: str | None
    detail: str | int | None
    farm_capacity: dict[str, int]
    nodes: list[NodeDecision]
    owner: str
    competitor: Competitor | None
    """A queued step that gets the next free resources before this one."""


def explain_step(connection: StoreConnection, step_id: str) -> PlacementDecision:
    """Evaluate the placement rules for the step on every node."""
    reply = functions.EXPLAIN_STEP.call(connection, {"step": step_id})
    decisions = []
    for decision in reply["nodes"]:
        node = decision["node"]
        used = dict(node["used"])
        decisions.append(
            NodeDecision(
                node=node["name"],
                state=nodes.get_node_state(node),
                drained=node.get("drain_reason"),
                eligible=decision["eligible"],
                reason=decision["reason"],
                detail=decision.get("detail"),
                capacity=node["capacity"],
                free={name: amount - used.get(name, 0) for name, amount in node["capacity"].items()},
                reserved_for=decision.get("reserved_for"),
                maintenance_at=to_datetime(node["maintenance"]["start_at"])
                if "maintenance" in node
                else None,
            )
        )
    decisions.sort(key=lambda decision: decision.node)
    limit = reply.get("limit")
    if "result_buffer_full" in reply["step"]:
        limit = "submitter_silent" if "submitter_silent_since" in reply["step"] else "result_buffer_full"
    return PlacementDecision(
        reply["step"]["claim_count"],
        limit,
        reply.get("detail"),
        dict(reply["capacity"]),
        decisions,
        reply["step"]["owner"],
        reply.get("competitor"),
    )
