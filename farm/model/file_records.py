"""The state of a task's named paths before and after an attempt, as the attempt's record stores it."""

import glob
import os
import stat
from collections.abc import Mapping
from enum import IntEnum
from hashlib import blake2b
from typing import NamedTuple

from farm.model.command.named_paths import PATTERN_PREFIX, Role

DIRECTORY_SIZE = -1


class FileState(NamedTuple):
    """`signature` changes whenever a file is written or replaced, and whenever a directory is replaced."""

    signature: int
    size: int
    """In bytes, or `DIRECTORY_SIZE`."""


class Change(IntEnum):
    """What happened to a path while the attempt ran."""

    NONE = 0
    CREATED = 1
    MODIFIED = 2


class FileRecord(NamedTuple):
    """A path that existed when an attempt ended. Only its hash is stored, since the command names it."""

    path_hash: int
    change: int
    signature: int
    size: int


def hash_text(text: str) -> int:
    """Return a 48-bit hash of `text` that is the same in every process."""
    return int.from_bytes(blake2b(os.fsencode(text), digest_size=6).digest())


def read_state(path: str, role: Role) -> FileState | None:
    """Return the state of a regular file, a directory or a pattern's matches, or None if there is none."""
    try:
        if path.startswith(PATTERN_PREFIX):
            matches = sorted(glob.iglob(path.removeprefix(PATTERN_PREFIX)))
            states = [(match, read_state(match, role)) for match in matches]
            return FileState(hash_text(ascii(states)), 0) if states else None
        # Most words are not paths, and `access` reports that without the cost of an exception.
        if not os.access(path, os.F_OK):
            return None
        status = os.stat(path)
    except OSError, ValueError, RecursionError:
        # A word may be unencodable, or a pattern too deep for `glob`. Neither may stop the runner.
        return None
    if stat.S_ISREG(status.st_mode):
        identity = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return FileState(hash_text(identity), status.st_size)
    if stat.S_ISDIR(status.st_mode) and role is not Role.FRAGMENT:
        return FileState(hash_text(str(status.st_ino)), DIRECTORY_SIZE)
    return None


class Snapshot:
    """The state of a task's named `paths` before it starts."""

    __slots__ = ("_states",)

    def __init__(self, paths: Mapping[str, Role]) -> None:
        self._states = [(path, role, read_state(path, role)) for path, role in paths.items()]

    def compare(self) -> list[FileRecord] | None:
        """Return a record for each path that exists now, or None if none does."""
        records = []
        for path, role, before in self._states:
            if after := read_state(path, role):
                change = Change.NONE if before == after else Change.MODIFIED if before else Change.CREATED
                records.append(FileRecord(hash_text(path), change.value, *after))
        return records or None
