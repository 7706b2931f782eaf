"""The steps of `farm up --shared`, and starting the server on another host of a shared farm."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from farm.embedded import service_account
from farm.embedded.background import build_daemon_environment, read_last_log_line
from farm.embedded.processes import POLL_SECONDS, Process
from farm.embedded.settings import get_server_socket, get_user_directory, write_private
from farm.embedded.storage import SHARED_MARKER, EmbeddedStore
from farm.errors import RefusedError
lazy from farm.store.connection import StoreConnection
lazy from farm.store.sharing import share_farm

_START_SECONDS = 60


def _can_run(command: list[str]) -> bool:
    options = service_account.get_subprocess_options(service_account.ensure_service_account())
    try:
        result = subprocess.run(
            command, cwd="/", env=build_daemon_environment(), capture_output=True, **options
        )
    except OSError:
        return False
    return result.returncode == 0


def check_host() -> None:
    """Raise RefusedError unless this process can start a shared farm. Create the service account."""
    if os.geteuid():
        raise RefusedError("a shared farm runs tasks as their submitters, so it needs root: use sudo")
    if get_server_socket() is None:
        raise RefusedError("FARM_SOCKET is empty, and a shared farm needs a socket: unset it")
    if not _can_run([sys.executable, "-P", "-c", "import farm.server"]):
        raise RefusedError(
            f"other users cannot run this installation of farm ({sys.executable}): install farm and its"
            " Python in a directory that everybody can read, such as /opt/farm"
        )


def ensure_runnable_redis(store: EmbeddedStore) -> None:
    """Make sure that the service account can run the store's Redis, which may be in root's cache."""
    server = Path(store.read_server_path())
    if _can_run([str(server), "--version"]):
        return
    if not server.is_relative_to(get_user_directory("XDG_CACHE_HOME", ".cache")):
        raise RefusedError(f"the service account cannot run {server}: install Redis for all users")
    service_account.ensure_service_directory(service_account.ensure_service_account())
    prefix = service_account.get_service_home() / server.parents[1].name
    shutil.rmtree(prefix, ignore_errors=True)
    shutil.copytree(server.parents[1], prefix, symlinks=True)
    for path in (prefix, *prefix.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755)
    store.write_server_path(str(prefix / server.relative_to(server.parents[1])))


def mark_shared(home: Path) -> None:
    """Mark the stopped farm in `home` as shared, and revoke the URL that its users had."""
    (home / "password").unlink(missing_ok=True)
    write_private(home / SHARED_MARKER, "")


def share_store(url: str) -> None:
    """Set the shared mode in the store at `url`, which may just have been restored or repaired."""
    with closing(StoreConnection(url)) as connection:
        share_farm(connection)


def is_server_listening() -> bool:
    """Return True if a server accepts connections on this host's socket."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(get_server_socket() or "") == 0


def wait_for_server(log: Path, get_process: Callable[[], Process], old: Process | None = None) -> None:
    """Wait until the socket is open. The exit of `old`, a previous server, is not a failed start."""
    deadline = time.monotonic() + _START_SECONDS
    while True:
        process = get_process()
        has_failed = process != old and not process.alive
        if is_server_listening():
            return
        if has_failed or time.monotonic() > deadline:
            raise RefusedError(f"the server did not start: {read_last_log_line(log)}")
        time.sleep(POLL_SECONDS)
