"""What the parts of one server process share."""

import os
import threading
import time
from dataclasses import dataclass, field

from farm.model.server import ServerOptions
from farm.store.connection import StoreConnection


@dataclass(slots=True)
class ServerContext:
    """The state of a running server. `connection` is thread-safe."""

    url: str
    options: ServerOptions
    connection: StoreConnection
    public_url: str = ""
    """The URL with which nodes on other machines reach the store."""
    instance: str = field(default_factory=lambda: os.urandom(8).hex())
    stopping: threading.Event = field(default_factory=threading.Event)
    leader_until: float = 0.0
    """The monotonic time before which no other server can be elected."""

    @property
    def is_leader(self) -> bool:
        """Whether this server is the leader. A job checks it again before each external side effect."""
        return time.monotonic() < self.leader_until
