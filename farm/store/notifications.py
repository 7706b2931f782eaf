"""The outbox of notifications, a sorted set of packed records by the time of their next delivery attempt."""

from farm.store.connection import StoreConnection
from farm.store.packing import unpack
lazy from farm.store.schema.records import NotificationRecord, Subscription, WallTime

_KEY = "farm:notification_outbox"
_MAX_READ_COUNT = 1000


def read_due(connection: StoreConnection, now: WallTime) -> dict[bytes, NotificationRecord]:
    """Return the notifications that are due at `now`, by their entries in the outbox."""
    entries = connection.execute_command("ZRANGE", _KEY, 0, now, "BYSCORE", "LIMIT", 0, _MAX_READ_COUNT)
    return {entry: unpack(entry) for entry in entries}


def postpone_notification(connection: StoreConnection, entry: bytes, until: WallTime) -> None:
    """Set the time of the next attempt, unless another server has delivered `entry`."""
    connection.execute_command("ZADD", _KEY, "XX", until, entry)


def remove_notification(connection: StoreConnection, entry: bytes) -> None:
    """Remove a notification that has been delivered or has expired."""
    connection.execute_command("ZREM", _KEY, entry)


def read_subscription(connection: StoreConnection, job_id: int) -> Subscription | None:
    """Return a job's targets and events, or None if it has none."""
    packed = connection.execute_command("HGET", "farm:subscriptions", job_id)
    return unpack(packed) if packed else None
