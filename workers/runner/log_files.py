"""The protocol by which the shipper deletes a log that its runner may append to again.

A runner locks a log while it has the log open, and the shipper deletes a log only while it holds that
lock. It first records the log's size in `shipped/RUNNER/JOB`. A runner that creates the log again
extends it to that size, without allocating space, so that offsets continue where the head's copy ends.
"""

import fcntl
import os
from contextlib import suppress

from farm.store.logs import get_log_path


def get_markers_directory(directory: str) -> str:
    """Return the directory that has a subdirectory of size markers for each runner."""
    return f"{directory}/shipped"


def read_shipped_size(directory: str, job: int, runner: str) -> int:
    """Return the size that a log had when it was last deleted, or 0."""
    try:
        return int(os.readlink(f"{get_markers_directory(directory)}/{runner}/{job}"))
    except FileNotFoundError:
        return 0


def open_log(directory: str, job: int, runner: str) -> tuple[int, int]:
    """Open and lock a log for appending. Return its descriptor and its size."""
    path = get_log_path(directory, job, runner)
    while True:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # On NFS, the link count does not show that an open file was deleted.
            if os.path.samestat(status := os.fstat(descriptor), os.stat(path)):
                size = status.st_size or read_shipped_size(directory, job, runner)
                if size != status.st_size:
                    os.ftruncate(descriptor, size)
                return descriptor, size
        except FileNotFoundError:
            pass
        except OSError:
            os.close(descriptor)
            raise
        os.close(descriptor)


def delete_log(directory: str, job: int, runner: str, shipped_size: int) -> bool:
    """Delete a log and return True, unless it is open or is longer than `shipped_size`."""
    path = get_log_path(directory, job, runner)
    with open(path, "r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if os.fstat(file.fileno()).st_size > shipped_size:
            return False
        markers = f"{get_markers_directory(directory)}/{runner}"
        os.makedirs(markers, exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(f"{markers}/{job}")
        # A short symbolic link is created atomically, and needs no data block.
        os.symlink(str(shipped_size), f"{markers}/{job}")
        os.unlink(path)
    with suppress(OSError):
        os.rmdir(os.path.dirname(path))
    return True
