"""The address of the head's server, which holds the blob store, and connections to it."""

import os
import socket
import ssl
from contextlib import ExitStack
from hashlib import sha256
from typing import NamedTuple

from farm.endpoint.channel import Channel, Header
from farm.errors import RefusedError, UnreachableError

TOKEN_LENGTH = 64
_CONNECT_TIMEOUT = 5
_REPLY_TIMEOUT = 60


class HeadAddress(NamedTuple):
    """What the head's server publishes in the store. Only those who have the store's URL can read it."""

    store_id: str
    """The random id of the blob store, which is also the name of a file in `directory`."""
    directory: str
    home: str
    uid: int
    hostname: str
    socket_path: str
    token: str
    host: str | None = None
    port: int | None = None
    fingerprint: str | None = None
    is_beside_store: bool = False
    """Whether the head runs on the store's machine, so that the host in the farm's URL reaches it too."""

    def has_local_socket(self) -> bool:
        """Return True if the head runs on this machine, and its Unix socket is accessible."""
        return self.hostname == os.uname().nodename and os.access(os.path.dirname(self.socket_path), os.X_OK)

    def is_routable(self) -> bool:
        """Return True if this process has a way to connect to the head while the head is up."""
        return self.port is not None or self.has_local_socket()

    def shares_home(self, log_directory: str) -> bool:
        """Return True if `log_directory` is in the head's own FARM_HOME, where the head reads it in place."""
        return (
            self.uid == os.geteuid()
            and log_directory.startswith(f"{self.home}/")
            and os.path.exists(f"{self.directory}/{self.store_id}")
        )


def connect_to_head(address: HeadAddress, store_host: str | None) -> Channel:
    """Return an authenticated channel. `store_host` is the host in the farm's URL, if it has one."""
    hosts: list[str | None] = [None] if address.has_local_socket() else []
    if address.port is not None:
        hosts += dict.fromkeys(filter(None, [store_host if address.is_beside_store else None, address.host]))
    cause = "it listens on no port"
    for host in hosts:
        try:
            with ExitStack() as stack:
                if host is None:
                    connection = stack.enter_context(socket.socket(socket.AF_UNIX))
                    connection.settimeout(_CONNECT_TIMEOUT)
                    connection.connect(address.socket_path)
                else:
                    connection = _connect_with_tls(host, address, stack)
                connection.sendall(address.token.encode())
                channel = Channel(connection)
                channel.receive()
                connection.settimeout(_REPLY_TIMEOUT)
                stack.pop_all()
                return channel
        except OSError as error:
            location = address.socket_path if host is None else f"{host}:{address.port}"
            cause = f"{location}: {error.strerror or error}"
    raise UnreachableError(f"the head's server on {address.hostname} does not answer ({cause})")


def _connect_with_tls(host: str, address: HeadAddress, stack: ExitStack) -> socket.socket:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    tcp_socket = stack.enter_context(socket.create_connection((host, address.port), _CONNECT_TIMEOUT))
    tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    tls_socket = stack.enter_context(context.wrap_socket(tcp_socket))
    if sha256(tls_socket.getpeercert(binary_form=True) or b"").hexdigest() != address.fingerprint:
        raise ConnectionError("its certificate does not match the fingerprint in the store")
    return tls_socket


def call_head(channel: Channel, request: Header, payload: bytes = b"") -> tuple[Header, bytes]:
    """Send `request` and return the reply."""
    try:
        channel.send(request, payload)
    except OSError as error:
        raise _describe_interruption(error) from None
    return receive_reply(channel)


def receive_reply(channel: Channel) -> tuple[Header, bytes]:
    """Return the head's next message. Raise RefusedError if it reports an error."""
    try:
        header, payload = channel.receive()
    except OSError as error:
        raise _describe_interruption(error) from None
    if "error" in header:
        raise RefusedError(header["error"])
    return header, payload


def _describe_interruption(error: OSError) -> UnreachableError:
    return UnreachableError(f"the connection to the head's server failed ({error.strerror or error})")
