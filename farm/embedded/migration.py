"""Running the store's migration from this host, for `farm up`, `farm down` and `farm migrate`."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from farm.embedded.settings import get_host_home
lazy from farm.store.connection import StoreConnection
lazy from farm.store.migrations.runner import Migrator


class MigrationOptions(NamedTuple):
    """The options of `farm migrate`."""

    drain: bool = False
    backup: bool = True
    backup_directory: Path | None = None


@contextmanager
def open_migrator(url: str, options: MigrationOptions | None = None) -> Iterator[Migrator]:
    """Yield a migrator for the store at `url` that reports its progress on standard error."""
    options = options or MigrationOptions()
    directory = (options.backup_directory or get_host_home() / "backups") if options.backup else None
    with closing(StoreConnection(url)) as connection:
        yield Migrator(connection, directory, options.drain, _print_progress)


def _print_progress(message: str) -> None:
    print(f"farm: {message}", file=sys.stderr)
