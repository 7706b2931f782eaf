"""A backup with output: a ZIP file with the store's snapshot and the blob store's logs."""

import io
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from compression.zstd import ZstdError
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from farm.errors import RefusedError
from farm.model.atomic_files import write_atomically

SNAPSHOT_NAME = "store.rdb"
_LOG_NAME = re.compile(r"[0-9a-f]+/logs/[0-9]+/[\w-]+\.log")
_BLOCK_BYTES = 1 << 20


class _Buffer(io.RawIOBase):
    """A file that cannot seek, so that ZipFile writes sequentially."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._chunks.append(data)
        return len(data)

    def take_data(self) -> bytes:
        """Remove and return what has been written."""
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


def stream_archive(files: Iterable[tuple[str, Iterable[bytes]]]) -> Iterator[bytes]:
    """Yield the chunks of an archive of `files`, each of which is a name and its content."""
    buffer = _Buffer()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_ZSTANDARD) as archive:
        for name, blocks in files:
            with archive.open(name, "w", force_zip64=True) as member:
                for block in blocks:
                    member.write(block)
                    yield buffer.take_data()
    yield buffer.take_data()


def is_archive(path: Path) -> bool:
    """Return True if `path` is a regular file that starts like an archive, and not like a bare snapshot."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(2) == b"PK"


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except zipfile.BadZipFile, ZstdError, EOFError, KeyError:
        raise RefusedError(f"{path} is not a whole backup. Give a file that `farm backup` wrote.") from None


def extract_snapshot(path: Path, target: Path) -> None:
    """Write the store's snapshot in the archive `path` to `target`."""
    with _open_archive(path) as archive, archive.open(SNAPSHOT_NAME) as member, open(target, "wb") as file:
        shutil.copyfileobj(member, file)


def extract_logs(path: Path, blob_directory: Path) -> None:
    """Add the logs in the archive `path` to a blob store. Logs only grow, so the longer copy is kept."""
    with _open_archive(path) as archive:
        for entry in archive.infolist():
            target = blob_directory / entry.filename
            if _LOG_NAME.fullmatch(entry.filename) and not (
                target.exists() and target.stat().st_size >= entry.file_size
            ):
                target.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(entry) as member:
                    write_atomically(target, iter(partial(member.read, _BLOCK_BYTES), b""), replace=True)
