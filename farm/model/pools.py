"""Autoscaling pools: their options, their allocations, and the state that the leading server keeps."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from farm.errors import InputError
from farm.model import limits
from farm.model.hosts import check_name
from farm.model.node import NodeOptions

type ProviderName = Literal["slurm", "pbs", "gridengine", "command"]
type PoolMode = Literal["active", "paused", "removing", "evicting"]
type AllocationState = Literal["submitting", "pending", "starting", "running", "ending"]

PROVIDERS = ("slurm", "pbs", "gridengine", "command")
DEFAULT_IDLE_EXIT = 300
MAX_NODES = 10_000
TOKEN_LENGTH = 6
"""The length of an allocation's random token. Its node is named POOL-TOKEN."""
_MAX_SHUTDOWN_SECONDS = 120


@dataclass(frozen=True, slots=True)
class PoolOptions:
    """The options of `farm autoscale add`. `node.lifetime` is unset, because it follows from `time`."""

    name: str
    provider: ProviderName
    max_nodes: int
    node: NodeOptions
    min_nodes: int = 0
    time: float | None = None
    start: str | None = None
    stop: str | None = None
    arguments: list[str] = field(default_factory=list)
    directory: str | None = None
    """The working directory of `start` and `stop`."""
    environment: dict[str, str] = field(default_factory=dict)
    """The variables that the provider's commands get in addition to the server's."""

    @property
    def lifetime(self) -> float | None:
        """A node's --lifetime. It leaves time to requeue tasks and ship output before a scheduler's limit."""
        if self.time is None or self.provider == "command":
            return self.time
        return self.time - min(_MAX_SHUTDOWN_SECONDS, self.time / 4)

    def validate(self) -> None:
        """Raise InputError if the options are invalid or contradict each other."""
        max_length = limits.NAME_LENGTH - TOKEN_LENGTH - 1
        if len(check_name("pool", self.name)) > max_length:
            raise InputError(f"a pool's name may have at most {max_length} characters")
        for group in self.node.groups:
            check_name("group", group)
        if self.provider not in PROVIDERS:
            raise InputError(f"--provider must be one of {', '.join(PROVIDERS)}, not {self.provider!r}")
        if not 1 <= self.max_nodes <= MAX_NODES:
            raise InputError(f"--max-nodes must be between 1 and {MAX_NODES:,}, not {self.max_nodes}")
        if not 0 <= self.min_nodes <= self.max_nodes:
            raise InputError(f"--min-nodes must be between 0 and --max-nodes, not {self.min_nodes}")
        if (self.node.slots or 0) < 1:
            raise InputError("--slots must be at least 1")
        for flag, seconds in (("--time", self.time), ("--idle-exit", self.node.idle_exit)):
            if seconds is not None and seconds < 1:
                raise InputError(f"{flag} must be at least 1s, not {seconds:g}s")
        if self.provider != "command":
            if self.start is not None or self.stop is not None:
                raise InputError("--start and --stop require --provider command")
        elif not (self.start or "").strip():
            raise InputError("--provider command requires --start LINE")
        elif self.arguments:
            raise InputError("--provider command takes no arguments after --; put them in --start")


@dataclass(slots=True)
class PoolAllocation:
    """A request to a provider for one node. Times are Unix timestamps."""

    node: str
    server_host: str
    """The host of the server that submitted it."""
    created_at: float
    changed_at: float
    is_permanent: bool = False
    """Whether it counts towards --min-nodes, in which case its node has no --idle-exit."""
    state: AllocationState = "submitting"
    job_id: str | None = None
    """The scheduler's id, once it is known."""
    surplus_since: float | None = None
    release_retry_at: float = 0


@dataclass(slots=True)
class PoolState:
    """The part of a pool that only the leading server writes. Times are Unix timestamps."""

    allocations: list[PoolAllocation] = field(default_factory=list)
    ended_nodes: list[str] = field(default_factory=list)
    """The nodes of ended allocations that are still registered."""
    observed_mem: int | None = None
    """The most memory that a node of the pool has offered."""
    last_error: str | None = None
    failed_at: float = 0
    failure_count: int = 0
    retry_at: float = 0
    polled_at: float = 0
    mode_revision: str = ""
    """The last `Pool.mode_revision` that the server has seen. A new one resets the backoff."""


@dataclass(frozen=True, slots=True)
class Pool:
    """A stored pool."""

    options: PoolOptions
    mode: PoolMode
    mode_revision: str
    state: PoolState


@dataclass(frozen=True, slots=True)
class PoolStatus:
    """A pool as `farm autoscale list` and the monitor show it."""

    name: str
    provider: str
    state: Literal["active", "backoff", "paused", "removing"]
    min_nodes: int
    max_nodes: int
    slots: int
    running: int
    pending: int
    allocations: list[AllocationStatus]
    last_error: str | None
    failed_at: datetime | None
    retry_at: datetime | None


@dataclass(frozen=True, slots=True)
class AllocationStatus:
    """An allocation as users see it."""

    node: str
    state: AllocationState
    job_id: str | None

    def __str__(self) -> str:
        return f"{self.node} {self.state}" + (f" (job {self.job_id})" if self.job_id else "")
