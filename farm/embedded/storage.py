"""The embedded farm's Redis server: its directory, settings, lock and state."""

import contextlib
import fcntl
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path
from typing import BinaryIO

from farm import capacity
from farm.embedded.address import ListenAddress
from farm.embedded.aof import AppendOnlyFiles
from farm.embedded.background import open_log, read_last_log_line, read_log_tail
from farm.embedded.certificate import ensure_certificate
from farm.embedded.options import FarmOptions
from farm.embedded.settings import (
    get_embedded_password,
    get_embedded_socket,
    get_farm_home,
    get_host_home,
    open_private,
    write_private,
)
from farm.errors import RefusedError
from farm.store.formats import FORMAT
lazy from farm.embedded import service_account
lazy from farm.embedded.redis_binary import find_server, is_supported_server

SHARED_MARKER = "shared"
"""The file in a shared farm's host directory. It is read before the store, which has the mode, is up."""
_WARNING = re.compile(r"\d+:[A-Z] .*? # (?!WARNING|oO0|Redis version|Configuration loaded|Server init)(.*)")


def ping(timeout: float = 1) -> str | None:
    """Return the server's reply to PING, such as PONG, LOADING or BUSY, or None if it is not running."""
    return send_command("PING", timeout=timeout)


def is_outdated() -> bool:
    """Return True if the store is up and must be migrated before this version can use it."""
    script = "return redis.status_reply(redis.call('HGET', 'farm:meta', 'format') or 'none')"
    stored_format = send_command("EVAL", script, "0") or ""
    return stored_format[:1].isdigit() and float(stored_format) < FORMAT


def is_marked_shared() -> bool:
    """Return True if `farm up --shared` has converted this host's embedded farm."""
    return (get_host_home() / SHARED_MARKER).exists()


def is_shared() -> bool:
    """Return True if the store is up and has the shared mode."""
    state = "cmsgpack.unpack(redis.call('HGET', 'farm:meta', 'state'))"
    return send_command("EVAL", f"return redis.status_reply(tostring({state}.shared))", "0") == "true"


def _copy_for_service_account(path: Path) -> Path:
    account = service_account.ensure_service_account()
    copy = service_account.ensure_service_directory(account) / path.name
    write_private(copy, path.read_text())
    os.chown(copy, account.pw_uid, account.pw_gid, follow_symlinks=False)
    return copy


def send_command(*arguments: str, timeout: float = 1) -> str | None:
    """Send a command without redis-py. Return the first word of the reply, or BUSY after `timeout`."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            connection.settimeout(timeout)
            connection.connect(get_embedded_socket())
            connection.sendall(
                f"AUTH {get_embedded_password()}\r\n{' '.join(map(_quote_argument, arguments))}\r\n".encode()
            )
            replies.readline()
            return replies.readline()[1:].decode().partition(" ")[0].strip() or None
    except TimeoutError:
        return "BUSY"
    except OSError:
        return None


def build_listener_settings(options: FarmOptions) -> dict[str, str]:
    """Return the Redis settings for `plan.listen`, in the order in which CONFIG SET must apply them."""
    if not options.listen:
        return {}
    host, port = ListenAddress.parse(options.listen)
    if not options.tls:
        return {"bind": host, "port": str(port)}
    pem_path = str(
        _copy_for_service_account(ensure_certificate()) if is_marked_shared() else ensure_certificate()
    )
    return {
        "port": "0",
        "tls-cert-file": pem_path,
        "tls-key-file": pem_path,
        "tls-auth-clients": "no",
        "tls-port": str(port),
        "bind": host,
    }


class EmbeddedStore:
    """The files and the server process of one host's embedded store."""

    def __init__(self, home: Path) -> None:
        self.directory = home / "store"
        self.log = home / "store.log"
        self.aof = AppendOnlyFiles(home)
        self._server = self.directory / "server"

    def choose_server(self) -> None:
        """Select a server. Prefer the current one, since an older one may not read its data."""
        self.directory.mkdir(mode=0o700, exist_ok=True)
        if not (self._server.exists() and is_supported_server(self.read_server_path())):
            self.write_server_path(find_server())

    def read_server_path(self) -> str:
        """Return the executable that this store uses."""
        return os.fsdecode(self._server.read_bytes())

    def write_server_path(self, path: str) -> None:
        """Use the executable at `path` from the next start."""
        write_private(self._server, path)

    def lock(self) -> BinaryIO:
        """Take the store's lock, which lasts until the last copy of the returned descriptor is closed."""
        lock = open_private(self.directory / "lock")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise RefusedError(
                f"another server has {self.directory} open, perhaps on a host of the same name. "
                "Stop it there, or set FARM_HOME to another directory."
            ) from None
        return lock

    def start(self, options: FarmOptions) -> subprocess.Popen[bytes]:
        """Start the server. It inherits the lock, so the data stay locked for exactly its lifetime."""
        with self.lock() as lock, open_log(self.log) as log:
            self.aof.verify()
            self.aof.trim_trailing_zeros()
            # A killed rewrite leaves a snapshot, which would keep the environments of jobs purged later.
            for path in self.directory.glob("temp-*"):
                path.unlink()
            socket_path, user_config = Path(get_embedded_socket()), get_farm_home() / "redis.conf"
            account = service_account.ensure_service_account() if is_marked_shared() else None
            if account:
                # The account cannot enter root's home, so it reaches the data only as its working directory.
                link, socket_path = (
                    socket_path,
                    service_account.ensure_service_directory(account) / "store.sock",
                )
                link.unlink(missing_ok=True)
                link.symlink_to(socket_path)
                if user_config.exists():
                    user_config = _copy_for_service_account(user_config)
            write_private(
                self.directory / "redis.conf", self._build_config(options, socket_path, user_config)
            )
            if account:
                service_account.transfer_ownership(self.directory, account)
            return subprocess.Popen(
                [self.read_server_path(), "/proc/self/cwd/redis.conf" if account else "./redis.conf"],
                cwd=self.directory,
                # Redis refuses a locale that is not installed, and its scripts compare strings by it.
                env={**os.environ, "FARM_URL": "", "LC_ALL": "C"},
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                **(service_account.get_subprocess_options(account) if account else {}),
            )

    def save_checkpoint(self) -> None:
        """Record what the running server has written, for `AppendOnlyFiles.verify`."""
        # If a rewrite deletes a file meanwhile or the disk is full, the previous checkpoint stays valid.
        with contextlib.suppress(OSError, RefusedError):
            previous = self.aof.read_checkpoint()
            # Before the first reply, a server that is loading may still truncate an incomplete command.
            if ping() == "PONG":
                checkpoint = self.aof.extend_checkpoint(previous)
                # Redis has one thread, so the second reply proves that no write was left incomplete.
                if checkpoint and checkpoint != previous and ping() == "PONG":
                    self.aof.write_checkpoint(checkpoint)

    def read_exit_reason(self, pid: int) -> str:
        """Return the reason that the server with `pid` exited, from its log."""
        lines = read_log_tail(self.log)
        warnings = [
            match[1] for line in lines if line.startswith(f"{pid}:") and (match := _WARNING.match(line))
        ]
        # The first warning is the cause, and later ones are its consequences.
        return " ".join(
            (warnings[0] if warnings else read_last_log_line(self.log)).removeprefix("Warning: ").split()
        )

    def _build_config(self, options: FarmOptions, socket_path: Path, user_config: Path) -> str:
        log_bytes = min(max(64 * 2**20, shutil.disk_usage(self.directory).free // 50), 256 * 2**20)
        lines = [
            "# Written at each start. Your own settings, such as maxmemory, go in FARM_HOME/redis.conf.",
            # An AOF rewrite can double the server's memory use, and tasks need the remainder.
            f"maxmemory {capacity.detect_memory() // 4}",
            'save ""',
            "appendfsync always",
            # A lower threshold causes constant rewrites with large Python calls. A higher one slows restarts.
            f"auto-aof-rewrite-min-size {log_bytes}",
            "repl-diskless-sync-delay 0",
            # This precedes the user's settings, which may add a TLS port and bind another address.
            "bind 127.0.0.1",
            *([f"include {_quote_argument(user_config)}"] if user_config.exists() else []),
            "appendonly yes",
            "aof-load-truncated yes",
            "maxmemory-policy noeviction",
            "daemonize no",
            'logfile ""',
            "dir ./",
            f"unixsocket {_quote_argument(socket_path)}",
            "unixsocketperm 600",
            f"requirepass {get_embedded_password()}",
            "port 0",
            *(f"{name} {_quote_argument(value)}" for name, value in build_listener_settings(options).items()),
        ]
        return "\n".join(lines) + "\n"


def _quote_argument(path: Path | str) -> str:
    """Quote `path` as one argument of a Redis configuration line or inline command."""
    characters = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\x{byte:02x}"
        for byte in os.fsencode(path)
    )
    return f'"{"".join(characters)}"'
