"""The options with which a node starts."""

from dataclasses import dataclass, field

SHIP_TIMEOUT = 600
"""The default of `NodeOptions.ship_timeout`."""


@dataclass(frozen=True)
class NodeOptions:
    """The options of `farm node start`. None selects the detected or default value."""

    home: str
    name: str | None = None
    slots: int | None = None
    groups: list[str] = field(default_factory=list)
    mem: int | None = None
    gpus: list[str] | None = None
    resources: dict[str, int] = field(default_factory=dict)
    lifetime: float | None = None
    idle_exit: float | None = None
    ship_timeout: float | None = None
    """How long a stopping node waits while shipping its output to the head makes no progress."""
