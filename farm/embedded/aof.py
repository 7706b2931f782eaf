"""The embedded store's append-only files (AOF), and the detection of damage that Redis would not report.

Redis starts empty without a manifest, and accepts a truncated or altered log. A checkpoint outside the
store's directory therefore records the size of each file and checksums of the incremental files.
"""

import json
import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from farm.embedded.settings import write_private
from farm.errors import RefusedError

MANIFEST_NAME = "appendonly.aof.manifest"
_BLOCK_SIZE = 2**16
_FILE_NAME = re.compile(r"appendonly\.aof\.(\d+)\.(?:base\.rdb|base\.aof|incr\.aof)")
_MANIFEST_LINE = re.compile(r"file (\S+) seq \d+ type ([bih])(?: \w+ \d+)*\n")


class FileCheckpoint(NamedTuple):
    """A prefix of a file that is known to be on disk."""

    size: int
    checksums: list[int]
    """The CRC-32 of each block. It is empty for a base file, which has Redis's own checksum."""


def get_sequence(name: str) -> int:
    """Return the sequence number in the name of a base or incremental file."""
    return int(name.split(".")[2])


def is_base(name: str) -> bool:
    """Return whether `name` is a snapshot, as opposed to an incremental file of later commands."""
    return ".base." in name


class AppendOnlyFiles:
    """The AOF directory of one host, and its checkpoint."""

    def __init__(self, home: Path) -> None:
        self.directory = home / "store" / "appendonlydir"
        self._checkpoint_path = home / "store-checkpoint.json"

    def list_files(self) -> list[str]:
        """Return the names of the base and incremental files on disk, in sequence order."""
        names = (path.name for path in self.directory.glob("*") if _FILE_NAME.fullmatch(path.name))
        return sorted(names, key=get_sequence)

    def read_manifest(self) -> list[str]:
        """Return the base file's name and then the incremental files'. The list is empty if it is invalid."""
        try:
            text = (self.directory / MANIFEST_NAME).read_text(errors="replace")
        except FileNotFoundError:
            return []
        names = []
        for line in text.splitlines(keepends=True):
            match = _MANIFEST_LINE.fullmatch(line)
            if not match or not _FILE_NAME.fullmatch(match[1]):
                return []
            if match[2] != "h":
                names.append(match[1])
        return names if names and is_base(names[0]) else []

    def read_checkpoint(self) -> dict[str, FileCheckpoint]:
        """Return the checkpoint by file name, in manifest order. It is empty if missing or unreadable."""
        try:
            entries = json.loads(self._checkpoint_path.read_bytes())
            return {name: FileCheckpoint(*entry) for name, entry in entries.items()}
        except FileNotFoundError, ValueError:
            return {}

    def write_checkpoint(self, checkpoint: dict[str, FileCheckpoint]) -> None:
        """Replace the checkpoint. Even an empty one records that the store has existed."""
        write_private(self._checkpoint_path, json.dumps(checkpoint))

    def extend_checkpoint(self, previous: dict[str, FileCheckpoint]) -> dict[str, FileCheckpoint]:
        """Return a checkpoint of the current files. Only bytes appended since `previous` are read."""
        checkpoint = {}
        for name in self.read_manifest():
            size, checksums = previous.get(name, FileCheckpoint(0, []))
            checksums = list(checksums)
            with open(self.directory / name, "rb") as file:
                end = os.fstat(file.fileno()).st_size
                if is_base(name):
                    size = size or end
                elif end > size:
                    # With `appendfsync everysec`, a power failure must not leave the checkpoint ahead.
                    os.fdatasync(file.fileno())
                    file.seek(size)
                    while block := file.read(min(end - size, _BLOCK_SIZE - size % _BLOCK_SIZE)):
                        checksums.append(zlib.crc32(block, checksums.pop() if size % _BLOCK_SIZE else 0))
                        size += len(block)
            checkpoint[name] = FileCheckpoint(size, checksums)
        return checkpoint

    def find_mismatch(self, name: str, expected: FileCheckpoint) -> int | None:
        """Return the offset of the first block that differs from `expected`, or None if all match."""
        with open(self.directory / name, "rb") as file:
            for index, checksum in enumerate(expected.checksums):
                offset = index * _BLOCK_SIZE
                if zlib.crc32(file.read(min(_BLOCK_SIZE, expected.size - offset))) != checksum:
                    return offset
        return None

    def verify(self) -> None:
        """Raise RefusedError unless the files are complete, or the store is new. No server may be running."""
        if damage := self.find_damage():
            raise RefusedError(
                f"the store in {self.directory} is damaged: {damage}.\n"
                "Run `farm repair` to recover it, or `farm restore FILE` to replace it with a backup."
            )

    def find_damage(self) -> str | None:
        """Describe the first inconsistency between the manifest, the checkpoint and the files."""
        present, listed, checkpoint = self.list_files(), self.read_manifest(), self.read_checkpoint()
        if not present and not listed:
            return "its data files are missing" if self._checkpoint_path.exists() else None
        if not listed:
            return f"{MANIFEST_NAME} is missing or invalid"
        # A rewrite since the checkpoint has legitimately deleted the files that it lists.
        rewritten = checkpoint and get_sequence(listed[0]) > get_sequence(next(iter(checkpoint)))
        for name in listed if rewritten else [*listed, *checkpoint]:
            if name not in present:
                return f"{name} is missing"
        last_sequence = max(map(get_sequence, listed[1:]), default=0)
        for name in present:
            size = (self.directory / name).stat().st_size
            if name not in listed:
                is_newer = not is_base(name) and get_sequence(name) > last_sequence
                if size and (is_newer or (name in checkpoint and not rewritten)):
                    return f"{MANIFEST_NAME} does not list {name}"
            elif name.endswith(".rdb") and not size:
                return f"{name} is empty"
            elif expected := checkpoint.get(name):
                if size < expected.size:
                    return f"{name} has {size} bytes, and had {expected.size}"
                if (offset := self.find_mismatch(name, expected)) is not None:
                    return f"{name} has a wrong checksum in the block at offset {offset}"
        return None

    def trim_trailing_zeros(self) -> None:
        """Remove the zeros that a power failure can leave after the last synced write.

        Redis drops a truncated last command, but refuses to load zeros. Every complete command ends with a
        line feed, so no acknowledged write is removed.
        """
        for name in self.read_manifest()[1:][-1:]:
            with open(self.directory / name, "r+b") as file:
                while size := file.seek(0, os.SEEK_END):
                    start = file.seek(max(0, size - _BLOCK_SIZE))
                    end = start + len(file.read().rstrip(b"\0"))
                    if end == size:
                        break
                    file.truncate(end)
