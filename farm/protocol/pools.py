"""Requests that manage autoscaling pools."""

from dataclasses import dataclass

from farm.model.pools import PoolMode, PoolOptions, PoolStatus
from farm.protocol.base import Request


@dataclass(frozen=True, slots=True)
class AddPool(Request[bool]):
    """Add a pool. The response is False if no server is running, so that the pool cannot start nodes yet."""

    options: PoolOptions


@dataclass(frozen=True, slots=True)
class ListPools(Request[list[PoolStatus]]):
    """List every pool with its allocations."""


@dataclass(frozen=True, slots=True)
class SetPoolMode(Request[None]):
    """Pause, resume or remove a pool. `evicting` is `removing` that requeues the running tasks."""

    name: str
    mode: PoolMode
