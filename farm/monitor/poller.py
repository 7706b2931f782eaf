"""The thread that polls the farm's state changes, so that nodes need to send nothing to the monitor."""

import logging
import threading
import time
from collections.abc import Callable

from farm.client.client import Client
from farm.errors import NotFoundError, UnreachableError
from farm.monitor.row_feed import RowFeed
from farm.monitor.summary import FarmSummary
from farm.protocol.monitoring import GetEventPosition, ReadStateChanges

logger = logging.getLogger(__name__)

_MIN_INTERVAL_SECONDS = 1.0
_MAX_INTERVAL_SECONDS = 5.0
# The interval grows so that polling uses at most this fraction of a CPU and of the store's time.
_MAX_LOAD_FRACTION = 0.05


class Poller(threading.Thread):
    """Updates `summary` and `feed` periodically. It calls `on_error` and exits if it cannot continue."""

    def __init__(
        self, client: Client, summary: FarmSummary, feed: RowFeed, on_error: Callable[[], object]
    ) -> None:
        super().__init__(name="poller", daemon=True)
        self._transport, self._summary, self._feed, self._on_error = client.transport, summary, feed, on_error
        self._read_position = self._transport.send(GetEventPosition())
        self._applied_position = self._read_position
        """The summary reflects all events up to here. It lags `_read_position` after a failed poll."""
        self.error: Exception | None = None
        """The exception that ended the thread, for example because the store was replaced."""

    def run(self) -> None:
        is_unreachable = False
        while True:
            start_cpu_seconds = time.thread_time()
            try:
                self._poll_changes(after_outage=is_unreachable)
                if is_unreachable:
                    logger.warning("the store is reachable again")
                is_unreachable = False
            except NotFoundError:
                pass  # A job was purged while it was being read.
            except UnreachableError as error:
                if not is_unreachable:
                    logger.warning("%s", error)
                is_unreachable, self._summary.nodes = True, None
            except Exception as error:
                self.error = error
                self._on_error()
                return
            cost_seconds = max(time.thread_time() - start_cpu_seconds, self._summary.node_read_seconds)
            time.sleep(
                min(max(_MIN_INTERVAL_SECONDS, cost_seconds / _MAX_LOAD_FRACTION), _MAX_INTERVAL_SECONDS)
            )

    def _poll_changes(self, *, after_outage: bool) -> None:
        changes = self._transport.send(ReadStateChanges(self._read_position))
        self._read_position = changes.position
        if after_outage or changes.has_gap:
            self._summary.invalidate_jobs(self._applied_position.timestamp)
            self._feed.clear_cache()
        changed_jobs = self._summary.update(changes.job_ids)
        self._applied_position = self._read_position
        self._feed.update(changes, changed_jobs, self._summary.nodes or [])
