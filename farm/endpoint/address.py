"""A farm's URL, in the forms that redis-py, kombu and messages need."""

import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, urlsplit

from redis.connection import Connection, parse_url

from farm.endpoint.redis_internals import TLSConnection
from farm.errors import InputError

CELERY_PREFIX = "farm:celery:"
DISPATCH_TASK = "farm.dispatch"
_CHUNK_BYTES = 2**18
_COMMON_OPTIONS = ("db", "username", "password")
_AUTHORITY_OPTIONS = (
    "ssl_ca_certs",
    "ssl_ca_path",
    "ssl_ca_data",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_password",
    "ssl_ciphers",
    "ssl_min_version",
    "ssl_cert_reqs",
    "ssl_check_hostname",
)


@cache
def _add_chunked_sending(connection_class: Any) -> type:
    """Subclass a connection to send in chunks, since a socket's timeout applies to a whole `sendall`."""

    def send_chunks(
        connection: Any, command: Sequence[bytes | memoryview], check_health: bool = True
    ) -> None:
        if max(map(len, command)) > _CHUNK_BYTES:
            views = [memoryview(part) for part in command]
            command = [
                view[start : start + _CHUNK_BYTES]
                for view in views
                for start in range(0, len(view), _CHUNK_BYTES)
            ]
        connection_class.send_packed_command(connection, command, check_health)

    return type(connection_class.__name__, (connection_class,), {"send_packed_command": send_chunks})


def _validate_options(url: SplitResult) -> None:
    """Reject the parts of a URL that redis-py would ignore or pass on to a connection unchecked."""
    pairs = parse_qsl(url.query, keep_blank_values=True)
    names = [name for name, _ in pairs]
    # An unescaped "/", "?" or "#" in a password ends up here, and must not be quoted in a message.
    if url.fragment or not all(re.fullmatch(r"[\w-]+", name) for name in names):
        raise ValueError("the query or fragment is malformed")
    if not (url.path if url.scheme == "unix" else re.fullmatch(r"(/\d*)?/?", url.path)):
        raise ValueError("the path is neither a socket nor a database number")
    supported = [*_COMMON_OPTIONS, "ssl_fingerprint"] if url.scheme == "rediss" else [*_COMMON_OPTIONS]
    if url.scheme == "rediss" and "ssl_fingerprint" not in names:
        supported += _AUTHORITY_OPTIONS
    for name, value in pairs:
        if name not in supported:
            raise InputError(
                f"the farm's URL has the unsupported option {name!r}: "
                f"this {url.scheme}:// URL accepts {', '.join(supported)}"
            )
        if not value or names.count(name) > 1:
            raise InputError(f"the option {name!r} in the farm's URL needs exactly one value")
        if name == "ssl_fingerprint" and not re.fullmatch(r"[0-9a-f]{64}", value):
            raise InputError(
                "ssl_fingerprint in the farm's URL needs 64 lowercase hexadecimal digits: "
                "copy the whole URL that `farm url` prints"
            )


@dataclass(frozen=True)
class StoreAddress:
    """A store's location and credentials."""

    url: str = field(repr=False)
    options: dict[str, Any] = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> StoreAddress:
        """Parse a URL in redis-py's form. TLS always verifies the server's certificate."""
        try:
            options = dict(parse_url(url))  # type: ignore[no-untyped-call]
            if host := options.get("host"):
                host.encode("idna")  # Connecting would raise the same error later.
            parts = urlsplit(url)
            _validate_options(parts)
        except InputError:
            raise
        except ValueError:
            # The library's message may quote part of the password.
            raise InputError(
                "the farm's URL is malformed: write redis://:PASSWORD@HOST:PORT, rediss://... or unix:///PATH,"
                " as `farm url` prints it"
            ) from None
        if parts.scheme == "rediss":
            options["connection_class"] = TLSConnection
            options |= {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
        options["connection_class"] = _add_chunked_sending(options.get("connection_class", Connection))
        return cls(url, options)

    @property
    def db(self) -> int:
        """The number of the Redis database."""
        return int(self.options.get("db", 0))

    @property
    def tls(self) -> dict[str, Any]:
        """The TLS settings, empty for a plain connection."""
        return {name: value for name, value in self.options.items() if name.startswith("ssl_")}

    @property
    def broker_url(self) -> str:
        """The URL in kombu's form."""
        user, password = (quote(self.options.get(name, ""), safe="") for name in ("username", "password"))
        login = f"{user}:{password}@" if user or password else ""
        if "path" in self.options:
            return f"redis+socket://{login}{quote(self.options['path'])}?virtual_host={self.db}"
        return f"{'rediss' if self.tls else 'redis'}://{login}{self}/{self.db}"

    def __str__(self) -> str:
        """Return the host and port, or the socket path, without the password."""
        if "path" in self.options:
            return str(self.options["path"])
        host = self.options.get("host", "localhost")
        return f"{f'[{host}]' if ':' in host else host}:{self.options.get('port', 6379)}"
