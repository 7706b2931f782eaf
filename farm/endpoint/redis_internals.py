"""Every use of redis-py's private API: certificate pinning, and access to a connection's socket."""

import socket
import ssl
from hashlib import sha256
from typing import Any

import redis


def get_socket(connection: Any) -> socket.socket:
    """Return the socket of an open redis-py connection, for a reply that redis-py cannot parse."""
    return connection._get_socket()  # type: ignore[no-any-return]


class FingerprintMismatchError(redis.ConnectionError):
    """The server's certificate does not have the `ssl_fingerprint` of the URL."""


class TLSConnection(redis.SSLConnection):
    """Verifies `ssl_fingerprint` if it is given, and otherwise the certificate chain and the hostname."""

    def __init__(self, ssl_fingerprint: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._fingerprint = ssl_fingerprint

    def _connect(self) -> socket.socket:
        # If redis-py stops calling this private method, its own verification rejects the certificate.
        if self._fingerprint is None:
            return super()._connect()  # type: ignore[no-untyped-call, no-any-return]
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        with redis.Connection._connect(self) as tcp_socket:  # type: ignore[no-untyped-call]
            tcp_socket.settimeout(self.socket_connect_timeout)
            tls_socket = context.wrap_socket(tcp_socket)
        # The handshake proves that the server has the private key. The password has not been sent yet.
        if sha256(tls_socket.getpeercert(binary_form=True) or b"").hexdigest() != self._fingerprint:
            tls_socket.close()
            raise FingerprintMismatchError("the server's certificate does not match ssl_fingerprint")
        tls_socket.settimeout(self.socket_timeout)
        return tls_socket
