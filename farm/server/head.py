"""The head's listeners: a private Unix socket and, under `listen`, a TLS port.

A peer first sends the token that the head has published in the store. Each of its requests then names an
`operation`.
"""

import fcntl
import hmac
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
lazy import ssl

from farm.embedded.address import ListenAddress
from farm.embedded.certificate import ensure_certificate, read_fingerprint
from farm.embedded.settings import get_farm_home, get_host_home, get_socket_path, open_private
from farm.endpoint.channel import Channel
from farm.endpoint.head import TOKEN_LENGTH, HeadAddress
from farm.errors import FarmError, InputError, RefusedError
from farm.server.blob_operations import BlobOperations, Operation
from farm.server.blob_store import BlobStore
from farm.server.context import ServerContext
from farm.server.periodic import PeriodicJob, start_periodic_job
from farm.store import head

log = logging.getLogger(__name__)

_AUTHENTICATION_TIMEOUT = 10
_IDLE_TIMEOUT = 600
_MAX_UNAUTHENTICATED = 64
_UPKEEP_SECONDS = 2
_LOOPBACK_HOSTS = (None, "localhost", "127.0.0.1", "::1")


class _Listener:
    """Serves each connection to `server_socket` in a thread."""

    def __init__(
        self,
        server_socket: socket.socket,
        tls: ssl.SSLContext | None,
        token: str,
        operations: dict[str, Operation],
    ) -> None:
        self._socket, self._tls, self._token, self._operations = server_socket, tls, token, operations
        self._unauthenticated = threading.Semaphore(_MAX_UNAUTHENTICATED)

    def accept_connections(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            self._unauthenticated.acquire()
            try:
                connection, _ = self._socket.accept()
                threading.Thread(target=self._serve_connection, args=(connection,), daemon=True).start()
            except OSError, RuntimeError:
                # The process is out of descriptors or threads, or it is stopping.
                self._unauthenticated.release()
                stopping.wait(0.1)

    def _serve_connection(self, connection: socket.socket) -> None:
        with suppress(OSError), ExitStack() as stack:
            try:
                stack.enter_context(connection).settimeout(_AUTHENTICATION_TIMEOUT)
                if self._tls:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    connection = stack.enter_context(self._tls.wrap_socket(connection, server_side=True))
                channel = Channel(connection)
                if not hmac.compare_digest(channel.read_exactly(TOKEN_LENGTH), self._token.encode()):
                    return
            finally:
                self._unauthenticated.release()
            connection.settimeout(_IDLE_TIMEOUT)
            channel.send({})
            while True:
                self._handle_request(channel)

    def _handle_request(self, channel: Channel) -> None:
        request, payload = channel.receive()
        try:
            if (name := request.get("operation")) not in self._operations:
                raise InputError(f"the head has no operation {name!r}: upgrade farm there")
            self._operations[name](channel, request, payload)
        except (FarmError, OSError) as error:
            channel.send({"error": f"on the head, {getattr(error, 'strerror', None) or error}"})


@contextmanager
def serve_blob_store(context: ServerContext, directory: Path) -> Iterator[None]:
    """Serve the blob store in `directory`, and keep its address published in the store."""
    connection, token = context.connection, os.urandom(TOKEN_LENGTH // 2).hex()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        blobs = BlobStore(directory, connection.identity, get_farm_home())
    except OSError as error:
        raise RefusedError(f"cannot keep the blob store in {directory}: {error.strerror}") from None
    operations = BlobOperations(connection, blobs)
    address = HeadAddress(
        store_id=blobs.store_id,
        directory=str(directory),
        home=str(get_farm_home()),
        uid=os.geteuid(),
        hostname=os.uname().nodename,
        socket_path=get_socket_path(get_host_home(), f"head-{connection.identity[:8]}.sock"),
        token=token,
    )
    with ExitStack() as stack:
        try:
            lock = stack.enter_context(open_private(directory / connection.identity / "lock"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RefusedError(f"another server holds the farm's blob store in {directory}") from None
        Path(address.socket_path).unlink(missing_ok=True)
        unix_socket = stack.enter_context(socket.create_server(address.socket_path, family=socket.AF_UNIX))
        stack.callback(Path(address.socket_path).unlink, missing_ok=True)
        listeners = [_Listener(unix_socket, None, token, operations.by_name)]
        if context.options.listen:
            listen = ListenAddress(context.options.listen, context.options.port)
            tcp_socket = stack.enter_context(listen.create_server())
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(ensure_certificate())
            listeners.append(_Listener(tcp_socket, tls, token, operations.by_name))
            address = address._replace(
                host=listen.to_public().host,
                port=tcp_socket.getsockname()[1],
                fingerprint=read_fingerprint(),
                is_beside_store=connection.address.options.get("host") in _LOOPBACK_HOSTS,
            )
        for listener in listeners:
            threading.Thread(
                target=listener.accept_connections, args=(context.stopping,), daemon=True
            ).start()
        head.publish_head_address(connection, address)

        for name, run in (
            ("head address", lambda _: head.publish_head_address(connection, address)),
            ("log deletion", lambda _: operations.collect_garbage()),
        ):
            start_periodic_job(context, PeriodicJob(name, _UPKEEP_SECONDS, run, leader_only=False))
        yield
