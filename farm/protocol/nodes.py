"""Requests that list and control nodes."""

from dataclasses import dataclass
from typing import Literal

from farm.model.records import NodeStatus
from farm.protocol.base import Request


@dataclass(frozen=True, slots=True)
class ListNodes(Request[list[NodeStatus]]):
    """List every node with its allocations."""


@dataclass(frozen=True, slots=True)
class SetNodeState(Request[None]):
    """Drain, resume, restart or remove a node. A drain without a `reason` is attributed to the principal."""

    name: str
    action: Literal["drain", "resume", "restart", "remove"]
    reason: str | None = None
    start_at: float | None = None
    end_at: float | None = None
    """With either timestamp, a drain is a maintenance window."""


@dataclass(frozen=True, slots=True)
class StopNode(Request[None]):
    """Make a node exit after its tasks or, with `now`, requeue them. With `wait`, return once it has."""

    name: str
    now: bool = False
    wait: bool = True
