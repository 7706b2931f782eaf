"""A runner's handle on one launcher. Its I/O never blocks, since the launcher's user can stop the process."""

import json
import os
import pickle
import select
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from farm.model.job.context import GPU_VISIBILITY_VARIABLES
from workers import processes
from workers.accounts import Account
from workers.clock import clock
from workers.runner.program import Site
lazy from farm.embedded.settings import get_server_socket

_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from workers.launcher.main import main; main()"
_INHERITED_VARIABLES = (
    "TMPDIR",
    "HOSTTYPE",
    "MACHTYPE",
    "OSTYPE",
    "CUDA_DEVICE_ORDER",
    *GPU_VISIBILITY_VARIABLES,
)
RECORD_PREFIX = "launcher-"
_READ_BYTES = 1 << 17
_EXIT_TIMEOUT_SECONDS = 5


class LauncherSettings(NamedTuple):
    """The first message to a launcher. It creates `directory` for results, scripts and inputs."""

    account: Account
    directory: Path
    site: Site
    parent_pid: int


def _replace_url_with_socket(site: Site) -> Site:
    """The URL has the store's password, so `farm` inside a task uses this host's server instead."""
    variables = {name: value for name, value in site.variables.items() if name != "FARM_URL"}
    return site._replace(variables=variables | {"FARM_SOCKET": str(get_server_socket() or "")})


class LauncherProcess:
    """One launcher. A file in `runner_directory` names its directory until that has been deleted."""

    def __init__(
        self, account: Account, directory: Path, site: Site, runner_directory: Path, signal_pipe: int = -1
    ) -> None:
        self.account, self.directory = account, directory
        self.started_at = clock()
        self.is_waiting = False
        """Whether its request for the next claim has arrived and is unanswered."""
        self.record = runner_directory / f"{RECORD_PREFIX}{directory.name}"
        self.record.write_text(json.dumps([account, str(directory)]))
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            # The user may be unable to enter the directories of symbolic links to the installation.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-c", _BOOTSTRAP, *map(os.path.realpath, sys.path)],
                stdin=child_socket.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env={name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
                start_new_session=True,
            )
        self.pid = self._process.pid
        processes.launcher_pids.add(self.pid)
        self._socket.setblocking(False)
        self._signal_pipe, self._poller = signal_pipe, select.poll()
        for descriptor in (self._socket.fileno(), signal_pipe):
            if descriptor >= 0:
                self._poller.register(descriptor, select.POLLIN)
        self._requests = msgpack.Unpacker(unicode_errors="surrogateescape", max_buffer_size=0)
        self._unsent, self._buffer = memoryview(b""), memoryview(bytearray(_READ_BYTES))
        self.send(LauncherSettings(account, directory, _replace_url_with_socket(site), os.getpid()))

    def has_exited(self) -> bool:
        """Return True if the process has exited."""
        return self._process.poll() is not None

    def send(self, message: object) -> None:
        """Start sending `message`. `receive` sends whatever the socket's buffer did not take."""
        self._unsent = memoryview(pickle.dumps(message))
        self._send_pending()
        if self._unsent:
            self._poller.modify(self._socket, select.POLLIN | select.POLLOUT)

    def _send_pending(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            self._unsent = self._unsent[self._socket.send(self._unsent, socket.MSG_NOSIGNAL) :]

    def receive(self, timeout: float) -> tuple[list[Any], bool]:
        """Wait for an event. Return the complete requests, and whether the runner has received a signal.

        Raise EOFError if the launcher has exited.
        """
        signalled = False
        for descriptor, event in self._poller.poll(timeout * 1000):
            if descriptor == self._signal_pipe:
                os.read(descriptor, 4096)
                signalled = True
            elif event == select.POLLOUT:
                self._send_pending()
                if not self._unsent:
                    self._poller.modify(self._socket, select.POLLIN)
            else:
                try:
                    size = self._socket.recv_into(self._buffer)
                except ConnectionError:
                    size = 0
                if not size:
                    raise EOFError
                self._requests.feed(self._buffer[:size])
        return list(self._requests), signalled

    def kill(self) -> int:
        """Kill the launcher, and return its exit code. Its descendants become children of this process."""
        self._process.kill()
        self._socket.close()
        exit_code = self._process.wait()
        processes.launcher_pids.discard(self.pid)
        return exit_code

    def close(self) -> None:
        """Have an idle launcher delete its directory and exit."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        if self.kill() == 0:
            self.record.unlink(missing_ok=True)


def remove_launcher_files(record: Path, site: Site) -> None:
    """Delete, as their owner, the directory and script copy of the killed launcher that `record` names."""
    with suppress(OSError, ValueError):
        account, directory = json.loads(record.read_text())
        LauncherProcess(Account(*account), Path(directory), site, record.parent).close()
