"""Find out why Redis rejects new connections."""

import socket
from contextlib import suppress

from farm.endpoint.address import StoreAddress

_TIMEOUT_SECONDS = 0.5


def _connect_socket(address: StoreAddress) -> socket.socket:
    options = address.options
    if "path" not in options:
        endpoint = options.get("host", "localhost"), options.get("port", 6379)
        return socket.create_connection(endpoint, _TIMEOUT_SECONDS)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(_TIMEOUT_SECONDS)
        connection.connect(options["path"])
    except OSError:
        connection.close()
        raise
    return connection


def read_rejection(address: StoreAddress) -> str | None:
    """Return the error with which Redis rejects a new connection, or None if it sends none.

    At `maxclients`, Redis writes the error and closes the connection without waiting for a command. Unless
    redis-py sends its first command before that, it discards the error and reports a broken pipe instead.
    """
    if address.tls:
        return None  # Redis rejects the connection before the handshake, so it cannot send the error.
    with suppress(OSError), _connect_socket(address) as connection:
        with suppress(OSError):
            connection.sendall(b"PING\r\n", socket.MSG_NOSIGNAL)
        reply = connection.recv(256).decode(errors="replace")
        if reply.startswith("-ERR "):
            return reply.removeprefix("-ERR ").strip()
    return None
