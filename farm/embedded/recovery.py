"""`farm restore` and `farm repair`. Both build a new AOF directory and keep the previous one."""

import mmap
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Container, Mapping
from pathlib import Path
from typing import NamedTuple

from farm.embedded.aof import MANIFEST_NAME, AppendOnlyFiles, get_sequence, is_base
from farm.embedded.background import read_log_tail
from farm.embedded.redis_binary import find_server, read_version
from farm.embedded.settings import get_blob_directory, open_private, write_private
from farm.embedded.storage import EmbeddedStore
from farm.errors import RefusedError
from farm.model import backup_archive

_COMMAND_HEADER = re.compile(rb"(?:#TS:\d+\r\n)*\*([1-9]\d{0,9})\r\n(?=\$\d+\r\n([A-Za-z]+)\r\n)")
_ARGUMENT_HEADER = re.compile(rb"\$(\d{1,12})\r\n")
# The script that creates a store writes this field exactly once.
_STORE_CREATION = b"\r\nfarm:meta\r\n$6\r\nformat\r\n"
_WRITER_VERSION = re.compile(rb"\xfa.(redis|valkey)-ver.(\d+\.\d+)", re.DOTALL)
_BASE_NAME = "appendonly.aof.1.base.rdb"
_EMPTY_BASE_NAME = "appendonly.aof.1.base.aof"


class Repair(NamedTuple):
    """The outcome of `farm repair`."""

    previous_directory: Path | None
    complete: bool
    """False if writes were lost, so that the store is back at an earlier state."""


def restore_backup(store: EmbeddedStore, backup: Path) -> Path | None:
    """Replace the store's data with `backup`. Return the directory that now has the previous data."""
    with store.lock(), tempfile.TemporaryDirectory(dir=store.directory) as directory:
        snapshot = backup
        if has_output := backup_archive.is_archive(backup):
            backup_archive.extract_snapshot(backup, snapshot := Path(directory, _BASE_NAME))
        staging = _stage_files(store, {_BASE_NAME: (snapshot, None)})
        try:
            if not _check_snapshot(store, staging / _BASE_NAME, backup):
                raise RefusedError(f"{backup} is not a whole backup. Give a file that `farm backup` wrote.")
            if has_output:
                backup_archive.extract_logs(backup, get_blob_directory())
            return _install_files(store.aof, staging)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def reset_store(store: EmbeddedStore) -> Path | None:
    """Replace the store's data with none. Return the directory that now has the previous data."""
    with store.lock():
        return _install_files(store.aof, _stage_files(store, {_EMPTY_BASE_NAME: None}))


def repair_store(store: EmbeddedStore) -> Repair | None:
    """Rebuild the store from every write that precedes the first damage. Return None if it is undamaged."""
    aof = store.aof
    with store.lock():
        damage, checkpoint = aof.find_damage(), aof.read_checkpoint()
        if not damage and not aof.list_files():
            return None
        base, incrementals = _select_files(aof)
        sources: dict[str, tuple[Path, int | None] | None] = {}
        if base and _check_base(store, aof.directory / base):
            sources[base] = aof.directory / base, None
        elif incrementals and _contains_store_creation(aof.directory / incrementals[0]):
            sources[_EMPTY_BASE_NAME] = None
        else:
            raise RefusedError(
                f"the base file in {aof.directory} is missing or corrupt, so no job can be recovered.\n"
                "Run `farm restore FILE` with a backup, or `farm repair --empty` to start without any job."
            )
        # The checkpoint is ahead of the files if the directory was replaced with an older copy.
        newest = max(map(get_sequence, incrementals), default=0)
        complete = bool(incrementals or not damage) and all(
            get_sequence(name) <= newest for name in checkpoint if not is_base(name)
        )
        # A corrupt command name after the checkpoint is valid syntax, so only the server's log reveals it.
        unknown_commands = re.findall(r"Unknown command '(\w+)' reading", "\n".join(read_log_tail(store.log)))
        for name in incrementals:
            path = aof.directory / name
            if not path.exists():
                complete = False
                break
            size = path.stat().st_size
            mismatch = aof.find_mismatch(name, checkpoint[name]) if name in checkpoint else None
            limit = size if mismatch is None else min(mismatch, size)
            valid_size = _measure_valid_prefix(path, limit, unknown_commands)
            sources[name] = path, valid_size
            if valid_size < size or mismatch is not None:
                complete = False
                break
        if complete and not damage and sources.get(base or ""):
            return None
        return Repair(_install_files(aof, _stage_files(store, sources)), complete)


def _select_files(aof: AppendOnlyFiles) -> tuple[str | None, list[str]]:
    """Return the base file and the incremental files that follow it, including any that are missing."""
    present = aof.list_files()
    bases = [name for name in present if is_base(name)]
    incrementals = [name for name in present if not is_base(name)]
    listings = [names for names in (list(aof.read_checkpoint()), aof.read_manifest()) if names]
    listings = [names for names in listings if names[0] in bases] or ([] if bases else listings)
    if listings:
        base = max((names[0] for names in listings), key=get_sequence)
        listed = [name for names in listings if names[0] == base for name in names[1:]]
    else:
        # Two base files mean an interrupted rewrite. The newer needs only the last incremental file.
        base, listed = (bases[-1] if bases else ""), (incrementals[-1:] if len(bases) > 1 else incrementals)
    if not listed + incrementals:
        return base, []
    first = min(map(get_sequence, listed or incrementals))
    last = max(map(get_sequence, listed + incrementals))
    return base, [f"appendonly.aof.{sequence}.incr.aof" for sequence in range(first, last + 1)]


def _check_base(store: EmbeddedStore, path: Path) -> bool:
    if not path.exists():
        return False
    if path.suffix == ".rdb":
        return _check_snapshot(store, path, path)
    size = path.stat().st_size
    return _measure_valid_prefix(path, size) == size


def _contains_store_creation(path: Path) -> bool:
    """Return whether the incremental file starts from an empty store, and so needs no base file."""
    if not path.exists() or not path.stat().st_size:
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(_STORE_CREATION) >= 0


def _measure_valid_prefix(path: Path, limit: int, unknown_commands: Container[str] = ()) -> int:
    """Return the length of the complete commands and transactions in the first `limit` bytes of `path`."""
    if not limit:
        return 0
    valid_size, offset, in_transaction = 0, 0, False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), limit, access=mmap.ACCESS_READ) as data:
        while command := _COMMAND_HEADER.match(data, offset):
            if command[2].decode() in unknown_commands:
                break
            offset = command.end()
            for _ in range(int(command[1])):
                if not (argument := _ARGUMENT_HEADER.match(data, offset)):
                    return valid_size
                offset = argument.end() + int(argument[1]) + 2
                if data[offset - 2 : offset] != b"\r\n":
                    return valid_size
            name = command[2].upper()
            in_transaction = name == b"MULTI" or (in_transaction and name != b"EXEC")
            if not in_transaction:
                valid_size = offset
    return valid_size


def _check_snapshot(store: EmbeddedStore, path: Path, origin: Path) -> bool:
    """Return whether the RDB file is intact, switching to the server on PATH if only that one can read it.

    An intact file that the embedded farm cannot use raises RefusedError, which names `origin`.
    """
    server = store.read_server_path()
    check = _run_rdb_check(server, path)
    with open(path, "rb") as file:
        header = file.read(64)
    writer = _WRITER_VERSION.search(header)
    if writer and re.search(rb"Can't handle RDB format version|Wrong signature", check.stdout):
        server = find_server()
        check = _run_rdb_check(server, path)
        required = f"{writer[1].decode().title()} {writer[2].decode()}"
        if not check.returncode:
            store.write_server_path(server)
        elif re.match(rb"REDIS\d{4}|VALKEY\d{3}", header):
            raise RefusedError(
                f"{origin} needs {required} or later, and {server} is version {read_version(server)}. "
                f"Install it (`conda install -c conda-forge {writer[1].decode()}-server`), "
                "put it first on PATH, and repeat this command."
            )
    databases = [int(number) for number in re.findall(rb"Selecting DB ID (\d+)", check.stdout)]
    if not check.returncode and databases and 0 not in databases:
        raise RefusedError(
            f"{origin} has its data in Redis database {databases[0]}, and the embedded farm uses database 0. "
            "Start a Redis of your own with it as dump.rdb, and set FARM_URL."
        )
    return not check.returncode


def _run_rdb_check(server: str, path: Path) -> subprocess.CompletedProcess[bytes]:
    # With this argv[0], the server checks a file and exits.
    return subprocess.run(["redis-check-rdb", path], executable=server, capture_output=True)


def _stage_files(store: EmbeddedStore, sources: Mapping[str, tuple[Path, int | None] | None]) -> Path:
    """Build an AOF directory. Each source is a path and the size to truncate it to, or None for no data."""
    staging = store.directory / "restoring"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(mode=0o700)
    for name, source in sources.items():
        with open_private(staging / name) as copy:
            if source:
                path, size = source
                with open(path, "rb") as original:
                    shutil.copyfileobj(original, copy)
                copy.truncate(size)
            copy.flush()
            os.fsync(copy.fileno())
    lines = (
        f"file {name} seq {get_sequence(name)} type {'b' if is_base(name) else 'i'}\n" for name in sources
    )
    write_private(staging / MANIFEST_NAME, "".join(lines))
    return staging


def _install_files(aof: AppendOnlyFiles, staging: Path) -> Path | None:
    """Make `staging` the AOF directory. Return the new path of the previous directory, if there was one."""
    archive = Path(f"{aof.directory}.before-{time.strftime('%Y%m%dT%H%M%S')}-{os.getpid()}")
    previous = aof.directory.rename(archive) if aof.directory.exists() else None
    # After a crash between the two renames, the empty checkpoint prevents a start without data.
    aof.write_checkpoint({})
    staging.rename(aof.directory)
    return previous
