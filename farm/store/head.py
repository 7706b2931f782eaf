"""The head in the store: its published address, and the nodes that cannot ship their output to it."""

import json
import os
import time
from contextlib import closing, suppress

from farm.errors import FarmError, RefusedError
from farm.store.connection import StoreConnection
from farm.store.packing import unpack
lazy from farm.endpoint.channel import Channel
lazy from farm.endpoint.head import HeadAddress, call_head, connect_to_head

START_SECONDS = 5
"""How long a reader waits for a head that does not answer, in case its server is starting."""
_RECONNECT_SECONDS = 0.2
_LEASE_MILLISECONDS = 6000


def read_head_address(connection: StoreConnection) -> HeadAddress | None:
    """Return the head's address, or None if the farm has no blob store. It outlives the head's server."""
    encoded = connection.execute_command("GET", "farm:head")
    return HeadAddress(**json.loads(encoded)) if encoded else None


def publish_head_address(connection: StoreConnection, address: HeadAddress) -> None:
    """Make `address` the head of the farm, or renew that. Refuse while another blob store is the head."""
    lease = "farm:head_lease", address.store_id
    connection.execute_command("SET", *lease, "NX", "PX", _LEASE_MILLISECONDS)
    holder = connection.execute_command("GET", lease[0])
    published = read_head_address(connection)
    if holder != address.store_id.encode():
        location = f" in {published.hostname}:{published.directory}" if published else ""
        raise RefusedError(
            f"another server holds the farm's blob store{location}. Stop it first, or start this server"
            " without --head."
        )
    connection.execute_command("PEXPIRE", lease[0], _LEASE_MILLISECONDS)
    # A store that was rolled back has an older token.
    if published != address:
        connection.execute_command("SET", "farm:head", json.dumps(address._asdict()))


def connect_to_published_head(connection: StoreConnection, address: HeadAddress) -> Channel:
    """Connect to the head at `address`, which was read from the store of `connection`."""
    return connect_to_head(address, connection.address.options.get("host"))


def open_head_channel(connection: StoreConnection) -> Channel | None:
    """Connect to the head. Return None if the farm has no blob store."""
    address = read_head_address(connection)
    return None if address is None else connect_to_published_head(connection, address)


def request_log_deletion(connection: StoreConnection) -> None:
    """Make the head delete the logs of purged jobs now. A head that is down does so when it starts."""
    with suppress(FarmError):
        if channel := open_head_channel(connection):
            with closing(channel):
                call_head(channel, {"operation": "delete_purged_logs"})


class HeadLogs:
    """Reads logs from the head's blob store, over one connection. It is not thread-safe."""

    def __init__(self, connection: StoreConnection) -> None:
        self.error: str | None = None
        """Why the last read could not ask the head."""
        self._connection = connection
        self._channel: Channel | None = None
        self._connect_at = 0.0

    @property
    def is_connected(self) -> bool:
        """Whether the head answered the last read."""
        return self._channel is not None

    def close(self) -> None:
        """Close the connection. A later read opens another."""
        if self._channel:
            self._channel.close()
        self._channel = None

    def read_block(self, node: str, job: int, runner: str, offset: int, length: int) -> bytes | None:
        """Return a block of a log, or None if there is no head, it has no such log, or `error` is set."""
        request = {"operation": "read_log", "node": node, "job": job, "runner": runner}
        while (is_reused := self.is_connected) or time.monotonic() >= self._connect_at:
            address, started_at = None if is_reused else read_head_address(self._connection), time.monotonic()
            try:
                self.error = None
                if address and address.is_routable():
                    self._channel = connect_to_published_head(self._connection, address)
                if self._channel:
                    reply, block = call_head(self._channel, request | {"offset": offset, "length": length})
                    return block if reply["exists"] else None
            except FarmError as error:
                self.error = str(error)
                self.close()
            if not is_reused:
                # A connection to a frozen head waits for the timeout, so do not repeat it for each task.
                now = time.monotonic()
                self._connect_at = now + max(_RECONNECT_SECONDS, 5 * (now - started_at))
        return None


def read_purge_count(connection: StoreConnection) -> int:
    """Return the number of jobs that have ever been purged."""
    return int(unpack(connection.execute_command("HGET", "farm:meta", "state"))["purge_count"])


def write_shipping_error(connection: StoreConnection, node: str, error: str | None) -> None:
    """Record why `node` cannot ship its output, or with None that it can."""
    if error is None:
        connection.execute_command("HDEL", "farm:shipping_errors", node)
    else:
        connection.execute_command("HSET", "farm:shipping_errors", node, error)


def read_shipping_errors(connection: StoreConnection) -> dict[str, str]:
    """Return, by node, the reason why it holds output that the head does not have."""
    errors = connection.execute_command("HGETALL", "farm:shipping_errors")
    return {os.fsdecode(node): os.fsdecode(error) for node, error in errors.items()}
