"""The election of the server that runs the background loop."""

from typing import NamedTuple

from farm.store.connection import StoreConnection
from farm.store.schema import functions

TERM_SECONDS = 5
"""The time after a leader's last tick at which another server can be elected."""


class Tick(NamedTuple):
    """The outcome of one iteration of a server's background loop."""

    is_leader: bool
    delay: float
    """The seconds until the next tick is due."""


def run_tick(connection: StoreConnection, instance: str, *, resign: bool = False) -> Tick:
    """Elect `instance` unless another server leads, and as the leader do the farm's timed work."""
    reply = functions.RUN_SERVER_TICK.call(
        connection, {"instance": instance, "term": 0 if resign else TERM_SECONDS * 1000}
    )
    delay = 0 if reply.get("drains_backlog") else min(1.0, reply["lease"] / 8000)
    return Tick(reply["is_leader"], delay)


def has_leader(connection: StoreConnection) -> bool:
    """Return True if a server is running the background loop."""
    return bool(connection.execute_command("EXISTS", "farm:leader"))
