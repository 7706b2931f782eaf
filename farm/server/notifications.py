"""Deliver the outbox's notifications through apprise, at least once.

An entry is removed only after its delivery. Each target has its own thread, so a slow one delays no other.
"""

import logging
import threading
from contextlib import suppress

lazy import apprise

from farm.errors import FarmError
from farm.server.context import ServerContext
from farm.store import notifications, settings
from farm.store.claims import read_store_time
from farm.store.connection import StoreConnection
lazy from farm.display.text import escape_control_characters, format_count, format_elapsed
lazy from farm.protocol.query import WHOLE_JOB, Filters
lazy from farm.protocol.reports import format_failure_groups
lazy from farm.service.failures import group_failures
lazy from farm.service.notification_targets import create_plugin
lazy from farm.service.selection_reader import read_selected_jobs
lazy from farm.store.schema.records import NotificationRecord

log = logging.getLogger(__name__)

_MAX_THREADS = 16
_MAX_FAILURE_GROUPS = 10
_MIN_RETRY_MILLISECONDS, _MAX_RETRY_MILLISECONDS = 1000, 600_000
_EXPIRY_MILLISECONDS = 3 * 86_400_000
_OUTCOMES = {"cancelled": "was cancelled", "skipped": "was skipped"}
_threads_by_target: dict[str, threading.Thread] = {}


def _format_title(notification: NotificationRecord) -> str:
    state = notification["state"]
    outcomes = {"start": "started", "canary": "is held because a canary failed"}
    outcome = outcomes.get(notification["event"]) or _OUTCOMES.get(state, state)
    # A mail client would decode "=?" in a header as the start of an encoded word.
    name = escape_control_characters(notification["name"]).replace("=?", "= ?")
    return f"farm job {notification['job']} ({name}) {outcome}"


def _format_summary(connection: StoreConnection, notification: NotificationRecord) -> str:
    """Return the job's task counts and failure groups, or only the title if it has been purged."""
    lines = [f"{_format_title(notification)}."]
    for job, selections in read_selected_jobs(connection, {notification["job"]: [WHOLE_JOB]}, Filters()):
        status = job.status
        counts = ", ".join(f"{count:,} {state}" for state, count in status.counts.items())
        lines.append(f"{format_count(status.total, 'task')}: {counts}.")
        if notification["event"] != "start":
            if status.started_at and status.ended_at:
                lines.append(f"Elapsed time: {format_elapsed(status.started_at, status.ended_at)}.")
            lines += format_failure_groups(group_failures(selections), _MAX_FAILURE_GROUPS)
    return "\n".join(lines)


def _send_notification(connection: StoreConnection, notification: NotificationRecord) -> str | None:
    """Attempt a delivery, and return why it failed, or None."""
    try:
        connection.refresh()
        config = settings.get_cached_config(connection)[1]
        plugin = create_plugin(notification["target"], config, is_shared=connection.is_shared)
        is_success = notification["state"] == "succeeded"
        is_delivered = apprise.Apprise(plugin).notify(
            title=_format_title(notification),
            body=_format_summary(connection, notification),
            body_format="text",
            notify_type="info"
            if notification["event"] == "start"
            else "success"
            if is_success
            else "failure",
        )
    except FarmError as error:
        return str(error)
    return None if is_delivered else f"the {plugin.service_name} target is unreachable or refused it"


def _deliver_notifications(context: ServerContext, due: dict[bytes, NotificationRecord], now: int) -> None:
    """Deliver the notifications of one target in order. After a failure, the rest are postponed too."""
    failure = None
    with suppress(FarmError):  # The entries stay in the outbox while the store is unreachable.
        for entry, notification in sorted(due.items(), key=lambda item: item[1]["created_at"]):
            if not context.is_leader:
                return
            failure = failure or _send_notification(context.connection, notification)
            age = now - notification["created_at"]
            if failure and age < _EXPIRY_MILLISECONDS:
                delay = min(max(age // 2, _MIN_RETRY_MILLISECONDS), _MAX_RETRY_MILLISECONDS)
                log.warning("notification of job %d: %s; retrying", notification["job"], failure)
                notifications.postpone_notification(context.connection, entry, now + delay)
                continue
            if failure:
                log.warning("notification of job %d: %s; it has expired", notification["job"], failure)
            notifications.remove_notification(context.connection, entry)


def deliver_notifications(context: ServerContext) -> None:
    """Start a delivery thread for each target that has due notifications and no thread."""
    for target in [target for target, thread in _threads_by_target.items() if not thread.is_alive()]:
        del _threads_by_target[target]
    now = int(read_store_time(context.connection) * 1000)
    due_by_target: dict[str, dict[bytes, NotificationRecord]] = {}
    for entry, notification in notifications.read_due(context.connection, now).items():
        due_by_target.setdefault(notification["target"], {})[entry] = notification
    for target, due in due_by_target.items():
        if target not in _threads_by_target and len(_threads_by_target) < _MAX_THREADS:
            thread = threading.Thread(target=_deliver_notifications, args=(context, due, now), daemon=True)
            _threads_by_target[target] = thread
            thread.start()
