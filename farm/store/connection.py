"""The connection to Redis: commands, script calls, retries, and the translation of failures to FarmError."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from farm.backoff import generate_delays
from farm.endpoint.address import StoreAddress
from farm.endpoint.redis_internals import FingerprintMismatchError
from farm.errors import FarmError, OutdatedFormatError, RefusedError, UnreachableError
from farm.store.formats import FORMAT
from farm.store.packing import pack, unpack
from farm.store.rejection import read_rejection
from farm.store.schema import functions
from farm.store.scripts import build_library
lazy from farm.store.schema.messages import ErrorCode, OpenReply, OpenRequest, WriteReply
lazy from farm.store.schema.records import FarmSettings

# The error codes of a server that is running but temporarily unable to serve the request.
_TRANSIENT_ERRORS = ("BUSY", "LOADING", "MISCONF", "READONLY")
_INITIAL_SETTINGS: FarmSettings = {"lease": 120_000, "max_reruns": 3, "owner_limits": {}, "capacity": {}}
_RETRIES_DISABLED = ContextVar("retries_disabled", default=False)


@contextmanager
def disable_retries() -> Iterator[None]:
    """Do not retry failed calls in this context, because the caller has its own deadline and retry loop."""
    token = _RETRIES_DISABLED.set(True)
    try:
        yield
    finally:
        _RETRIES_DISABLED.reset(token)


class ScriptError(FarmError):
    """A script rejected its request. The caller turns `code` and `detail` into a message for the user."""

    def __init__(self, code: ErrorCode, detail: Any) -> None:
        super().__init__(f"the store rejected the request: {code}")
        self.code, self.detail = code, detail


class StoreIdentityError(RefusedError):
    """The store at this address is not the one that the connection was opened on."""


class StoreConnection:
    """A thread-safe and fork-safe connection to one store.

    Every script is idempotent. So once the store has replied, a failed call is retried for `retry_timeout`
    seconds, which covers a restart of Redis and a lost reply.
    """

    def __init__(
        self, url: str, *, retry_timeout: float = 10, timeout: float = 10, remedy: str | None = None
    ) -> None:
        self.address = StoreAddress.parse(url)
        self._retry_timeout, self._remedy = retry_timeout, remedy or "check that it is up, and FARM_URL"
        options: dict[str, Any] = self.address.options | {
            "socket_timeout": timeout,
            "socket_connect_timeout": min(timeout, 5),
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
            "driver_info": None,
        }
        if "path" not in options:
            options["socket_keepalive"] = True
        self.redis: Any = redis.Redis(connection_pool=redis.ConnectionPool(max_connections=10_000, **options))
        self._idle_connections: list[Any] = []
        self.identity = ""
        self.revision = 0
        self.is_shared = False
        self.config: Mapping[str, Any] | None = None
        """The result of `Config.to_dict`, or None if no configuration has been stored."""

    def close(self) -> None:
        """Close the sockets. A later call opens them again."""
        self.redis.connection_pool.disconnect()

    def open(self) -> None:
        """On first use, check that the store is reachable and has this version's format."""
        if not self.identity:
            self.refresh()

    def is_reachable(self) -> bool:
        """Return True if the store has this version's format or is new, and PING succeeds without retries."""
        try:
            with disable_retries():
                return bool(self.execute_command("PING"))
        except UnreachableError, OutdatedFormatError:
            return False

    def refresh(self) -> None:
        """Read the store's identity and configuration. Create the store if Redis has none."""
        request: OpenRequest = {"identity": os.urandom(8).hex(), "initial_settings": _INITIAL_SETTINGS}
        reply: OpenReply = unpack(
            self.run_with_retries(lambda: self._call_function("open_store", pack(request)))
        )
        if reply["format"] > FORMAT:
            raise RefusedError(
                f"the store at {self.address} has format {reply['format']}, and this version reads format"
                f" {FORMAT}: upgrade farm on this host"
            )
        if reply["format"] < FORMAT:
            raise OutdatedFormatError(
                f"the store at {self.address} has format {int(reply['format'])}, and this version reads"
                f" format {FORMAT}: run `farm migrate`"
            )
        self.identity = self.identity or reply["identity"]
        self.config = unpack(bytes.fromhex(reply["config"])) if "config" in reply else None
        self.revision = reply["revision"]
        self.is_shared = reply.get("shared", False)

    def call_script(self, name: str, request: Mapping[str, object], *blobs: bytes) -> Any:
        """Run a script and return its reply. `farm.store.schema.functions` has the typed equivalents."""
        return self.call_script_with_blobs(name, request, *blobs)[0]

    def call_script_with_blobs(self, name: str, request: Mapping[str, object], *blobs: bytes) -> list[Any]:
        """Run a script, and return its reply followed by any raw values. Omit fields that are None."""
        self.open()
        packed = pack({key: value for key, value in request.items() if value is not None})
        raw = self.run_with_retries(lambda: self._call_function(name, packed, *blobs))
        packed_reply, *rest = raw if isinstance(raw, list) else [raw]
        reply = unpack(packed_reply) or {}
        if "error" in reply:
            raise ScriptError(reply["error"], reply.get("detail"))
        return [reply, *rest]

    def execute_command(self, *arguments: object) -> Any:
        """Run an idempotent Redis command."""
        self.open()
        encoded = [
            os.fsencode(argument) if isinstance(argument, str) and not argument.isascii() else argument
            for argument in arguments
        ]
        return self.run_with_retries(lambda: self._send_command(*encoded))

    def drain_work_list(self, reply: WriteReply) -> None:
        """Run the work list until it is empty, if `reply` reports a backlog."""
        while reply.get("backlog"):
            reply = functions.DRAIN_WORK_LIST.call(self, {})

    def _send_command(self, *arguments: object) -> Any:
        """Make one round trip. The socket is kept, since redis-py's pool costs more than a small script."""
        pool, connection = self.redis.connection_pool, None
        with suppress(IndexError):
            connection = self._idle_connections.pop()
        if not connection or connection.pid != os.getpid():
            connection = pool.get_connection()
        try:
            pool.ensure_connection(connection)
            connection.send_command(*arguments)
            return self.redis.parse_response(connection, arguments[0])
        except BaseException:
            # Otherwise a late reply would be taken for the reply to the next request.
            connection.disconnect()
            raise
        finally:
            self._idle_connections.append(connection)

    def _call_function(self, name: str, *arguments: bytes) -> Any:
        request, *blobs = arguments
        command = (
            "FCALL",
            f"{build_library(self.address.db).name}_{name}",
            0,
            request,
            self.identity,
            *blobs,
        )
        try:
            return self._send_command(*command)
        except redis.ResponseError as error:
            if "Function not found" not in str(error):
                raise
        self.load_library()
        return self._send_command(*command)

    def load_library(self) -> None:
        """Load this version's Lua library into Redis."""
        try:
            self._send_command("FUNCTION", "LOAD", "REPLACE", build_library(self.address.db).source)
        except redis.exceptions.OutOfMemoryError:
            raise RefusedError(
                "the store's memory is too full to load this version's scripts: raise Redis's maxmemory,"
                " or run `farm purge` with the previous version"
            ) from None

    def run_with_retries[T](self, action: Callable[[], T]) -> T:
        """Run `action`, retry it after transient Redis errors, and translate the others."""
        deadline, delays = None, None
        while True:
            try:
                return action()
            except redis.RedisError as error:
                self._raise_if_permanent(error)
                loading = isinstance(error, redis.BusyLoadingError)
                deadline = deadline or time.monotonic() + (
                    0 if _RETRIES_DISABLED.get() else self._retry_timeout
                )
                if time.monotonic() >= deadline or not (self.identity or loading):
                    # redis-py's message repeats the address before the system's error text.
                    cause = str(error).rstrip(".").rpartition(". ")[2]
                    if type(error) is redis.ConnectionError:
                        cause = read_rejection(self.address) or cause
                    raise UnreachableError(
                        f"the farm at {self.address} does not answer ({cause}): {self._remedy}"
                    ) from None
            delays = delays or generate_delays(0.01, 0.25)
            time.sleep(next(delays))

    def _raise_if_permanent(self, error: redis.RedisError) -> None:
        text = str(error)
        # redis-py moves the error codes that it knows out of the text, which keeps any other.
        code = error.status_code if error.status_code not in (None, "ERR") else text.partition(" ")[0]
        if isinstance(error, redis.AuthenticationError | redis.exceptions.NoPermissionError):
            raise UnreachableError(
                f"the farm at {self.address} refused the login: use the URL that `farm url` prints there"
            ) from None
        if isinstance(error, FingerprintMismatchError):
            raise UnreachableError(
                f"the certificate of {self.address} does not match the URL's ssl_fingerprint, so the password"
                " was not sent: use the URL that `farm url` prints there"
            ) from None
        if "CERTIFICATE_VERIFY_FAILED" in text:
            cause = text.partition("verify failed: ")[2].partition(" (_ssl")[0].rstrip(".")
            raise UnreachableError(
                f"the certificate of {self.address} is not trusted ({cause}): use the whole URL that"
                " `farm url` prints. For your own certificate, use its hostname and add ?ssl_ca_certs=FILE"
            ) from None
        if isinstance(error, redis.exceptions.OutOfMemoryError):
            raise RefusedError(
                "the store's memory is full, so it takes no new jobs: delete ended ones with `farm purge`,"
                " or raise Redis's maxmemory"
            ) from None
        if code == "WRONGSTORE":
            raise StoreIdentityError(
                f"the store at {self.address} was wiped or replaced, and its jobs are gone: connect again"
            ) from None
        if "unknown command" in text and "FCALL" in text:
            raise RefusedError(f"the Redis at {self.address} is too old: farm needs 7.0 or later") from None
        if isinstance(error, redis.ResponseError) and code not in _TRANSIENT_ERRORS:
            raise error
