"""Backing up a store and migrating it to the current format."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import redis

from farm.errors import FarmError, RefusedError
from farm.model.atomic_files import write_atomically
from farm.store.backup import stream_snapshot
from farm.store.connection import StoreConnection
from farm.store.formats import FORMAT
from farm.store.migrations import format_2
from farm.store.migrations.base import (
    FENCED_FARM_FIELD,
    AlreadyMigratedError,
    BatchWriter,
    Migration,
    execute_command,
    run_script,
)
from farm.store.migrations.old_nodes import wait_until_idle
from farm.store.scripts import build_library

MIGRATIONS = (format_2.MIGRATION,)


@dataclass(frozen=True)
class Migrator:
    """Migrates one store. Every method may be interrupted, repeated, or run by several processes at once."""

    connection: StoreConnection
    backup_directory: Path | None
    """Where the backup is written, or None for no backup."""
    drain: bool
    """Whether to stop nodes that are running tasks and wait for them, instead of refusing."""
    report: Callable[[str], None]
    """Receives progress messages for the user."""

    def migrate_store(self) -> bool:
        """Convert the store to the current format. Return False if it already had that format."""
        was_outdated = self._find_next_migration() is not None
        while migration := self.fence_store():
            with suppress(AlreadyMigratedError):
                writer = BatchWriter(self.connection, migration)
                migration.convert_store(writer)
                self._delete_old_libraries()
                writer.complete_migration()
        self.connection.open()
        # An old client loads its library again before it learns that the format has changed.
        self._delete_old_libraries()
        if was_outdated:
            self.report(f"migrated the store to format {FORMAT}")
        return was_outdated

    def fence_store(self) -> Migration | None:
        """Back up the store and shut out its clients and nodes. Return the migration that is due, if any."""
        has_backup = False
        while (migration := self._find_next_migration()) and self._read_format() == migration.source_format:
            dead_nodes = wait_until_idle(self.connection, migration, drain=self.drain)
            # Redis refuses a library when its memory is full. That must happen while the old one still works.
            self.connection.run_with_retries(self.connection.load_library)
            if self.backup_directory and not has_backup:
                self._write_backup(self.backup_directory, migration.source_format)
                has_backup = True
            run_script(
                self.connection,
                "fence_store",
                format=migration.source_format,
                fenced_format=migration.fenced_format,
                farm_field=migration.old_farm_field,
                fenced_farm_field=FENCED_FARM_FIELD,
                claim_count_field=migration.claim_count_field,
                heartbeat_field=migration.heartbeat_field,
                dead_nodes=dead_nodes,
            )
        return migration

    def wait_for_old_nodes(self) -> None:
        """Return once no node of an older version is running tasks, or refuse unless `drain` is set."""
        if migration := self._find_next_migration():
            wait_until_idle(self.connection, migration, drain=self.drain)

    def _read_format(self) -> float:
        return float(execute_command(self.connection, "HGET", "farm:meta", "format") or FORMAT)

    def _find_next_migration(self) -> Migration | None:
        current = self._read_format()
        return next((each for each in MIGRATIONS if each.source_format <= current < each.target_format), None)

    def _write_backup(self, directory: Path, store_format: int) -> None:
        path = directory / f"format-{store_format}-{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(2).hex()}.rdb"
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, stream_snapshot(self.connection), replace=False)
        except (OSError, FarmError) as error:
            raise RefusedError(
                f"the store was not migrated, because its backup to {directory} failed: {error}. Run"
                " `farm migrate` with another --backup-directory, or with --no-backup if you have your own."
            ) from None
        if self._read_format() == store_format:
            self.report(f"backed up the store to {path}")
        else:
            # Another process has made its own backup and begun, so this one may be partly converted.
            path.unlink()

    def _delete_old_libraries(self) -> None:
        """Delete the libraries of other versions. A farm in another database reloads its own on next use."""
        current = build_library(self.connection.address.db).name
        for library in execute_command(self.connection, "FUNCTION", "LIST"):
            name = library[library.index(b"library_name") + 1].decode()
            if re.fullmatch(r"farm_[0-9a-f]{16}", name) and name != current:
                with suppress(redis.ResponseError):  # Another process may have deleted it.
                    execute_command(self.connection, "FUNCTION", "DELETE", name)
