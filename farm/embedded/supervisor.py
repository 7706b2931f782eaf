"""Keep the embedded farm's store, server and node running: `python -m farm.embedded.supervisor`.

SIGUSR1 starts any missing child without delay. SIGTERM stops the node, the server and the store. The
process runs for as long as the farm does, so it saves memory by importing neither redis-py nor Celery.
"""

import contextlib
import fcntl
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from farm.backoff import generate_delays
from farm.embedded import storage
from farm.embedded.address import ListenAddress
from farm.embedded.background import build_module_command, open_log
from farm.embedded.disk import DiskMonitor
from farm.embedded.options import FarmOptions
from farm.embedded.processes import POLL_SECONDS, Process
from farm.embedded.settings import get_blob_directory, get_embedded_url, get_host_home, open_private
from farm.errors import FarmError
from farm.wakeup import create_signal_pipe

NODE_STOP_TIMEOUT = 60
STORE_STOP_TIMEOUT = 30
SERVER_STOP_TIMEOUT = 10
_INITIAL_DELAY_SECONDS = 0.1
_MAX_DELAY_SECONDS = 10
_BACKOFF_RESET_SECONDS = 10
_CHECK_INTERVAL_SECONDS = 2


def stop_children(home: Path) -> None:
    """Stop the node first, so that it can commit its results, then the server, and then the store."""
    Process.from_pid_file(home, "node").stop(signal.SIGTERM, NODE_STOP_TIMEOUT)
    Process.from_pid_file(home, "server").stop(signal.SIGTERM, SERVER_STOP_TIMEOUT)
    storage.EmbeddedStore(home).save_checkpoint()
    Process.from_pid_file(home, "store").stop(signal.SIGTERM, STORE_STOP_TIMEOUT)


class Child:
    """A child process that is restarted when it exits, with exponential backoff."""

    def __init__(
        self, home: Path, role: str, launch: Callable[[], subprocess.Popen[bytes]], delay: float = 0
    ) -> None:
        self._home, self._role, self._launch = home, role, launch
        self._process: subprocess.Popen[bytes] | None = None
        self._started_at = 0.0
        self._delays = generate_delays(_INITIAL_DELAY_SECONDS, _MAX_DELAY_SECONDS)
        self._due_at = time.monotonic() + delay

    @property
    def running(self) -> bool:
        """Whether the process was running at the last call of `reap`."""
        return self._process is not None

    @property
    def start_delay(self) -> float:
        """The seconds until the process should be started, or infinity if it is running."""
        return float("inf") if self.running else self._due_at - time.monotonic()

    def start(self) -> None:
        """Start the process, or schedule another try if that fails."""
        self._started_at = time.monotonic()
        try:
            self._process = self._launch()
            Process.from_pid(self._process.pid).write_pid_file(self._home, self._role)
        except (OSError, FarmError) as error:
            _write_log(f"cannot start the {self._role}: {error}")
            self.schedule_restart()

    def reap(self) -> int | None:
        """Return the exit status if the process has exited since the last call, and otherwise None."""
        if self._process is None or (status := self._process.poll()) is None:
            return None
        _write_log(f"the {self._role} ended with status {status}")
        self._process = None
        self.schedule_restart()
        return status

    def suspend_restarts(self) -> None:
        """Do not restart the process until `reset_backoff` is called."""
        self._due_at = float("inf")

    def reset_backoff(self) -> None:
        """Make the process due to start immediately."""
        self._due_at, self._delays = 0.0, generate_delays(_INITIAL_DELAY_SECONDS, _MAX_DELAY_SECONDS)

    def kill(self) -> None:
        """Send SIGKILL to the process."""
        if self._process:
            self._process.kill()

    def terminate(self, timeout: float) -> None:
        """Send TERM, so that it can end its descendants, and KILL after `timeout` seconds."""
        if self._process and self._process.poll() is None:
            Process.from_pid(self._process.pid).stop(signal.SIGTERM, timeout)

    def schedule_restart(self) -> None:
        """Make the process due to start after the next backoff delay."""
        now = time.monotonic()
        if now - self._started_at > _BACKOFF_RESET_SECONDS:
            self.reset_backoff()
        self._due_at = now + next(self._delays)


def _start_node(home: Path) -> subprocess.Popen[bytes]:
    farm_options = FarmOptions.load(home)
    options = {"home": str(home), "slots": farm_options.slots, "gpus": farm_options.gpus}
    return _start_module("workers", options, home / "node.log")


def _start_server(home: Path) -> subprocess.Popen[bytes]:
    farm = FarmOptions.load(home)
    options = {
        "blob_directory": str(get_blob_directory()),
        "listen": farm.listen and ListenAddress.parse(farm.listen).host,
        "port": farm.blob_port or 0,
    }
    return _start_module("farm.server", options, home / "server.log")


def _get_server_delay(options: FarmOptions) -> float:
    """Return the seconds before the server's first start, which must not take CPU time from `farm up`."""
    return 1 if options.node and not (options.listen or storage.is_marked_shared()) else 0


def _start_module(module: str, options: Mapping[str, object], log_path: Path) -> subprocess.Popen[bytes]:
    with open_log(log_path) as log:
        return subprocess.Popen(
            build_module_command(module, json.dumps(options)),
            env={**os.environ, "FARM_URL": get_embedded_url()},
            stdout=log,
            stderr=log,
        )


def _write_log(message: str) -> None:
    # A full disk must not end the supervisor.
    with contextlib.suppress(OSError):
        os.write(2, f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {message}\n".encode(errors="replace"))


def supervise_children(home: Path, lock: int) -> None:
    """Run until SIGTERM or SIGINT arrives, or until `home` is deleted."""
    signals = create_signal_pipe(signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    Process.from_pid(os.getpid()).write_pid_file(home, "supervisor")
    store = Child(home, "store", lambda: storage.EmbeddedStore(home).start(FarmOptions.load(home)))
    node = Child(home, "node", lambda: _start_node(home))
    server = Child(home, "server", lambda: _start_server(home), _get_server_delay(FarmOptions.load(home)))
    disk = DiskMonitor(storage.EmbeddedStore(home).directory)
    received = b""
    while signal.SIGTERM not in received and signal.SIGINT not in received:
        if os.fstat(lock).st_nlink == 0:
            # The data are gone. A clean shutdown would unlink the socket of a new farm at the same path.
            store.kill()
            server.kill()
            node.terminate(NODE_STOP_TIMEOUT)
            return
        disk.check()
        storage.EmbeddedStore(home).save_checkpoint()
        store.reap()
        server.reap()
        if node.reap() == 0:
            node.suspend_restarts()
        if signal.SIGUSR1 in received:
            store.reset_backoff()
            node.reset_backoff()
            if storage.is_marked_shared():
                server.reset_backoff()
        if store.start_delay <= 0:
            store.start()
        if node.start_delay <= 0 and not FarmOptions.load(home).node:
            node.suspend_restarts()
        for child in (node, server):
            if child.start_delay <= 0 and storage.ping() == "PONG":
                # `farm up` migrates an outdated store, and neither child can open it before that.
                # A shared farm's node must also wait for the mode, or it would run users' tasks as root.
                if storage.is_outdated() or (storage.is_marked_shared() and not storage.is_shared()):
                    child.schedule_restart()
                else:
                    child.start()
        waiting = (store, node, server) if store.running else (store,)
        timeout = min(_CHECK_INTERVAL_SECONDS, *(child.start_delay for child in waiting))
        ready, _, _ = select.select([signals], [], [], max(timeout, POLL_SECONDS))
        received = os.read(signals, 4096) if ready else b""
    disk.release_reserve()
    stop_children(home)
    store.reap()
    server.reap()
    node.reap()


def main() -> None:
    """Supervise this host's farm. Exit with an error if another supervisor is running."""
    home = get_host_home()
    with open_private(home / "supervisor.lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(f"another farm is running in {home}, perhaps on a host of the same name")
        supervise_children(home, lock.fileno())


if __name__ == "__main__":
    main()
