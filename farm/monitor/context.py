"""The state that all request handlers share."""

from collections.abc import Callable
from dataclasses import dataclass

from farm.client.client import Client
from farm.monitor.flower_adapter import FlowerAdapter
from farm.monitor.log_cache import LogCache
from farm.monitor.summary import FarmSummary


@dataclass(frozen=True)
class MonitorContext:
    """Stored in the Tornado application's settings under the key `farm`."""

    get_client: Callable[[str], Client]
    """Returns the client that acts for a logged-in user."""
    summary: FarmSummary
    log_cache: LogCache
    flower: FlowerAdapter
