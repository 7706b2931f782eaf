"""Migrate, and raise a signal before one Redis command. Arguments: URL COMMAND_INDEX SIGNAL_NUMBER."""

import itertools
import signal
import sys
from contextlib import closing

import redis

from farm.store.connection import StoreConnection
from farm.store.migrations import base, old_nodes
from farm.store.migrations.runner import Migrator


def main(url, command_index, signal_number):
    # Tiny batches give many points of interruption.
    base._BATCH_COMMANDS, base._READ_COUNT = 3, 7
    old_nodes._SILENCE_SECONDS = 0
    indices, execute_command = itertools.count(), redis.Redis.execute_command

    def interrupt_command(*arguments, **options):
        if next(indices) == int(command_index):
            signal.raise_signal(int(signal_number))
        return execute_command(*arguments, **options)

    redis.Redis.execute_command = interrupt_command
    with closing(StoreConnection(url)) as connection:
        Migrator(connection, None, False, print).migrate_store()


if __name__ == "__main__":
    main(*sys.argv[1:])
