"""The Unix socket of a shared farm. Each user's connections are passed to a process of their own.

That process has its own memory limit and interpreter lock, so one user's requests cannot stall or crash
those of another. The listener itself reads nothing from a connection.
"""

import fcntl
import logging
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from farm.embedded.background import build_module_command
from farm.errors import RefusedError
from farm.server.credentials import read_peer_uid

log = logging.getLogger(__name__)

_ACCEPT_RETRY_SECONDS = 0.1


class _UserProcess:
    """A `farm.server.user_process`. It exits when it is idle or when its channel is closed."""

    def __init__(self, url: str) -> None:
        self._channel, child_channel = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._channel.setblocking(False)
        with child_channel:
            self._process = subprocess.Popen(
                build_module_command("farm.server.user_process"),
                stdin=child_channel.fileno(),
                env={**os.environ, "FARM_URL": url},
            )

    def pass_connection(self, peer: socket.socket) -> bool:
        """Pass `peer` to the process. Return False if the process accepts no more connections."""
        try:
            socket.send_fds(self._channel, [b"."], [peer.fileno()])
        except BrokenPipeError, ConnectionResetError:
            return False
        return True

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> None:
        self._channel.close()
        self._process.kill()
        self._process.wait()


def _accept_connections(url: str, listener: socket.socket, stopping: threading.Event) -> None:
    processes: dict[int, _UserProcess] = {}
    while not stopping.is_set():
        try:
            with listener.accept()[0] as peer:
                uid = read_peer_uid(peer)
                if uid in processes and not processes[uid].pass_connection(peer):
                    processes.pop(uid).stop()
                if uid not in processes:
                    processes[uid] = _UserProcess(url)
                    processes[uid].pass_connection(peer)
        except BlockingIOError:
            pass  # This user connects faster than the user's process accepts, so the connection is dropped.
        except OSError as error:
            if not stopping.is_set():
                log.warning("cannot accept a connection: %s", error)
                time.sleep(_ACCEPT_RETRY_SECONDS)
        for uid in [uid for uid, process in processes.items() if process.has_exited()]:
            processes.pop(uid).stop()
    for process in processes.values():
        process.stop()


@contextmanager
def bind_socket(path: str) -> Iterator[socket.socket]:
    """Listen on `path`, for every user. The file remains afterwards, so that no client falls back."""
    directory = Path(path).parent
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            if not directory.exists():
                directory.mkdir()
                directory.chmod(0o755)
            status = directory.stat()
            if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
                raise RefusedError(
                    f"other users can write {directory}, so they could replace the farm's socket:"
                    " set FARM_SOCKET to a path in a directory that only root can write"
                )
            lock = os.open(f"{path}.lock", os.O_WRONLY | os.O_CREAT, 0o600)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(FileNotFoundError):
                os.unlink(path)
            listener.bind(path)
            os.chmod(path, 0o666)
        except BlockingIOError:
            raise RefusedError(f"another server is listening on {path}") from None
        except OSError as error:
            raise RefusedError(f"cannot listen on {path}: {error.strerror or error}") from None
        listener.listen(socket.SOMAXCONN)
        try:
            yield listener
        finally:
            os.close(lock)


@contextmanager
def serve_socket(url: str, listener: socket.socket) -> Iterator[None]:
    """Serve the farm at `url` on `listener`, in a thread."""
    stopping = threading.Event()
    thread = threading.Thread(target=_accept_connections, args=(url, listener, stopping), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()
