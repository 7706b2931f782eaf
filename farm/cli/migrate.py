"""`farm migrate`."""

from pathlib import Path
from typing import Annotated

import typer

from farm.display.warnings import print_warning
from farm.embedded import lifecycle
from farm.embedded.migration import MigrationOptions, open_migrator
from farm.embedded.settings import get_configured_url, get_embedded_url
from farm.errors import InputError


def migrate_store(
    drain: Annotated[
        bool, typer.Option("--drain", help="Stop the old nodes, and wait for their running tasks to end.")
    ] = False,
    backup_directory: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write the backup. Default: in FARM_HOME.")
    ] = None,
    no_backup: Annotated[
        bool, typer.Option("--no-backup", help="Write no backup, because you have made your own.")
    ] = False,
) -> None:
    """Convert a store that an older version of farm created.

    The store is backed up first. The command is safe to interrupt and to repeat. It refuses while an old node
    is running tasks, unless you give --drain. The embedded farm is up afterwards.

    Examples:
        farm migrate
        farm migrate --drain --backup-directory /data/backups
    """
    if no_backup and backup_directory:
        raise InputError("--no-backup and --backup-directory are mutually exclusive")
    options = MigrationOptions(drain, not no_backup, backup_directory)
    url = get_configured_url() or get_embedded_url()
    if url == get_embedded_url():
        lifecycle.start_farm(explicit=False, migration=options)
    with open_migrator(url, options) as migrator:
        migrator.migrate_store()
    print_warning("the store is up to date")
