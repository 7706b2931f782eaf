"""Celery remote control: allow inspection, map revoke to cancel and refuse all other commands."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from celery.worker.control import Panel, nok, ok, stats

from farm.endpoint.address import StoreAddress
from farm.errors import FarmError
lazy from farm.client.client import Client
lazy from farm.model.selectors import Selector, parse_id_selector

log = logging.getLogger(__name__)

# All other commands write files, or change the queues, pool or worker without updating the store.
_READ_ONLY_COMMANDS = frozenset(
    {
        *("ping", "conf", "clock", "heartbeat", "registered", "active_queues"),
        *("active", "reserved", "scheduled", "revoked", "query_task"),
    }
)
# Handlers run on the thread that consumes dispatch messages, so they must return quickly.
_REPLY_TIMEOUT_SECONDS = 0.7


def _cancel_tasks(url: str, selectors: list[Selector]) -> dict[str, str]:
    # The client is imported lazily, because few nodes ever receive a revoke.
    try:
        with Client(url) as client:
            client.select(*selectors).cancel(wait=False)
    except FarmError as error:
        log.warning("revoke: %s", error)
        return dict(nok(str(error)))
    return dict(ok(f"cancelled {' '.join(selector.text for selector in selectors)}"))


def _refuse_command(state: Any, **_: object) -> Any:
    return nok("farm manages this worker: use `farm node` and `farm config`")


def install_handlers(url: str) -> None:
    """Replace Celery's remote control handlers with those for the farm at `url`."""
    canceller = ThreadPoolExecutor(1)

    def revoke(state: Any, task_id: object, **_: object) -> Any:
        try:
            # An empty list of selectors would select all of the user's jobs.
            selectors = list(
                map(parse_id_selector, (task_id if isinstance(task_id, list) else [task_id]) or [""])
            )
        except FarmError as error:
            return nok(str(error))
        future = canceller.submit(_cancel_tasks, url, selectors)
        try:
            return future.result(_REPLY_TIMEOUT_SECONDS)
        except TimeoutError:
            return ok("the cancel is under way: `farm status` shows its effect")

    def safe_stats(state: Any, **_: object) -> Any:
        # Celery's statistics include the password of a Unix socket broker, and Flower would display it.
        return stats(state) | {"broker": {"transport": "redis", "hostname": str(StoreAddress.parse(url))}}

    Panel.data.update(dict.fromkeys(Panel.data.keys() - _READ_ONLY_COMMANDS, _refuse_command))
    Panel.data.update(revoke=revoke, terminate=revoke, stats=safe_stats)
