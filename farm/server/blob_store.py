"""The head's copies of the runners' logs.

A shipped log is `DIRECTORY/IDENTITY/logs/JOB/RUNNER.log`, byte for byte as its runner wrote it, so the
offsets in attempts' records apply to it. The logs of nodes that share the head's FARM_HOME are not copied.
They stay in those nodes' directories, and are read and purged there.
"""

import errno
import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from farm.errors import InputError
from farm.model.hosts import check_name
from farm.store.logs import get_log_path, get_shipped_logs_directory

_RUNNER_NAME = re.compile(r"[0-9A-Za-z_-]{1,64}")
# Above the margin at which the embedded store refuses jobs, since the two usually share a disk.
_MAX_MARGIN_BYTES = 512 * 2**20


class BlobStore:
    """The logs of the store `identity`. It is thread-safe, provided that each log has one writer."""

    def __init__(self, directory: Path, identity: str, home: Path) -> None:
        self._home, self._identity = home, identity
        self._logs = get_shipped_logs_directory(directory, identity)
        self._logs.mkdir(parents=True, exist_ok=True)
        for path in (directory.parent, directory, self._logs.parent):
            _sync_directory(path)
        self.store_id = _get_or_create_id(directory)
        self._lock = threading.Lock()
        self._new_jobs: set[int] = set()
        self._node_directories: dict[str, list[Path]] = {}

    def append(self, job: int, runner: str, offset: int, data: bytes) -> int:
        """Store `data`, which is at `offset` in a log, and return the size of the log once it is synced.

        Bytes that the log already has are skipped. Nothing is written if `offset` is past its end.
        """
        path = _resolve_log(self._logs, job, runner)
        path.parent.mkdir(exist_ok=True)
        with self._lock:
            self._new_jobs.add(job)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            size = file.seek(0, os.SEEK_END)
            if offset <= size < offset + len(data):
                self._require_space(len(data))
                size += file.write(data[size - offset :])
                file.flush()
            # Also if nothing was written: a previous server process may have died before its fsync.
            os.fsync(file.fileno())
        if offset == 0:
            _sync_directory(path.parent)
            _sync_directory(self._logs)
        return size

    def _require_space(self, byte_count: int) -> None:
        if self.get_free_bytes() < byte_count:
            raise OSError(errno.ENOSPC, f"the disk under {self._logs} is nearly full")

    def get_free_bytes(self) -> int:
        """Return the bytes that can still be stored, which leaves a margin for the store's own files."""
        usage = shutil.disk_usage(self._logs)
        return max(0, usage.free - min(_MAX_MARGIN_BYTES, usage.total // 5))

    def read(self, node: str, job: int, runner: str, offset: int, length: int) -> bytes | None:
        """Return a block of a log, or None if the head has no such log."""
        for directory in self._iter_directories(node):
            with suppress(FileNotFoundError), open(_resolve_log(directory, job, runner), "rb") as file:
                return os.pread(file.fileno(), length, offset)
        return None

    def _iter_directories(self, node: str) -> Iterator[Path]:
        yield self._logs
        yield from self._node_directories.get(node, ())
        check_name("node", node)
        if directories := self._find_node_directories(node):
            self._node_directories[node] = directories
            yield from directories

    def _find_node_directories(self, node: str = "*") -> list[Path]:
        """Return the readable log directories of `node`, or of all nodes, in the head's FARM_HOME."""
        return list(self._home.glob(f"*/nodes/{node}/logs/{self._identity}-*"))

    def _iter_job_directories(self) -> Iterator[Path]:
        for directory in (self._logs, *self._find_node_directories()):
            yield from (path for path in directory.glob("*/") if path.name.isdigit())

    def iter_logs(self) -> Iterator[Path]:
        """Yield the path of every log, which ends in JOB/RUNNER.log."""
        for directory in self._iter_job_directories():
            yield from directory.glob("*.log")

    def list_jobs(self) -> list[int]:
        """Return the ids of the jobs that have logs."""
        return sorted({int(directory.name) for directory in self._iter_job_directories()})

    def pop_new_jobs(self) -> list[int]:
        """Return the ids of the jobs whose logs have been appended to since the last call."""
        with self._lock:
            jobs, self._new_jobs = sorted(self._new_jobs), set()
        return jobs

    def delete_jobs(self, jobs: set[int]) -> None:
        """Delete the logs of `jobs`."""
        for directory in self._iter_job_directories() if jobs else ():
            if int(directory.name) in jobs:
                shutil.rmtree(directory, ignore_errors=True)


def _resolve_log(directory: Path, job: int, runner: str) -> Path:
    if not isinstance(job, int) or job < 1 or not _RUNNER_NAME.fullmatch(runner):
        raise InputError(f"job {job!r} and runner {runner!r} do not name a log")
    return Path(get_log_path(str(directory), job, runner))


def _get_or_create_id(directory: Path) -> str:
    if (path := next(directory.glob("id-*"), None)) is None:
        (path := directory / f"id-{os.urandom(8).hex()}").touch()
    return path.name


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
