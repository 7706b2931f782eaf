"""What a migration declares, and the batched reads and writes with which it converts a store."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from itertools import count
from typing import Any

from farm.store.connection import StoreConnection
from farm.store.packing import pack, unpack

FENCED_FARM_FIELD = "migrating"
"""The field of `farm:meta` that holds the farm record during a migration."""

_READ_COUNT = 500
_BATCH_COMMANDS = 1000
_BATCH_BYTES = 2**20

type Converter = Callable[[Any], Any]
"""Returns an unpacked value in the new format. A value that already has that format is returned unchanged."""


@dataclass(frozen=True)
class Migration:
    """The conversion to `target_format` from the format before it."""

    target_format: int
    convert_store: Callable[[BatchWriter], None]
    old_farm_field: str
    new_farm_field: str
    """The farm record's field in `farm:meta`. It differs from the old one, which keeps old clients out."""
    claim_count_field: str
    heartbeat_field: str
    """This and `claim_count_field` are fields of the old format's node record."""

    @property
    def source_format(self) -> int:
        """The format that this migration reads."""
        return self.target_format - 1

    @property
    def fenced_format(self) -> float:
        """The store's format while this migration is incomplete."""
        return self.target_format - 0.5


class AlreadyMigratedError(Exception):
    """Another process has completed the migration."""


def execute_command(connection: StoreConnection, *arguments: object) -> Any:
    """Run a Redis command without the format check of `StoreConnection.execute_command`."""
    return connection.run_with_retries(lambda: connection.redis.execute_command(*arguments))


def run_script(connection: StoreConnection, name: str, **request: object) -> bool:
    """Run the Lua file `name` of this package, and return its boolean reply."""
    source = files(__package__).joinpath(f"{name}.lua").read_bytes()
    return bool(execute_command(connection, "EVAL", source, 0, pack(request)))


def rename_fields(names: Mapping[str, str], **converters: Converter) -> Converter:
    """Return a converter that renames a record's fields, and applies `converters` by the new names."""

    def convert_record(record: Any) -> Any:
        renamed = {names.get(name, name): value for name, value in dict(record).items()}
        return renamed | {name: each(renamed[name]) for name, each in converters.items() if renamed.get(name)}

    return convert_record


def convert_items(converter: Converter) -> Converter:
    """Return a converter that applies `converter` to each item of a list."""
    return lambda items: list(map(converter, items))


class BatchWriter:
    """Converts the keys of a fenced store. Memory use is bounded by one read and one batch of writes."""

    def __init__(self, connection: StoreConnection, migration: Migration) -> None:
        self._connection, self._migration = connection, migration
        self._commands: list[tuple[str | bytes, ...]] = []
        self._byte_count = 0

    def add_command(self, *command: str | bytes) -> None:
        """Add an idempotent command to the batch. It is skipped if its key does not exist."""
        if len(self._commands) >= _BATCH_COMMANDS or self._byte_count >= _BATCH_BYTES:
            self.flush()
        self._commands.append(command)
        self._byte_count += sum(map(len, command))

    def flush(self) -> None:
        """Write the batch, or raise AlreadyMigratedError."""
        commands, self._commands, self._byte_count = self._commands, [], 0
        fenced_format = self._migration.fenced_format
        if not run_script(self._connection, "write_batch", fenced_format=fenced_format, commands=commands):
            raise AlreadyMigratedError

    def scan_keys(self) -> Iterator[str]:
        """Yield each of farm's keys at least once, after all earlier commands have been written."""
        self.flush()
        for keys in self._scan_keys("SCAN", pattern="farm:*"):
            yield from (key.decode(errors="surrogateescape") for key in keys)

    def convert_hash(self, key: str, select_converter: Callable[[str], Converter | None]) -> None:
        """Convert each packed value of a hash for whose field `select_converter` returns a converter."""
        for values in self._scan_keys("HSCAN", _encode_key(key)):
            for field, packed in values.items():
                if converter := select_converter(field.decode(errors="surrogateescape")):
                    self.add_command("HSET", key, field, pack(converter(unpack(packed))))

    def rename_hash_field(self, key: str, old_field: str, new_field: str) -> None:
        """Move a value to another field of its hash, if it has not been moved yet."""
        if (value := execute_command(self._connection, "HGET", _encode_key(key), old_field)) is not None:
            self.add_command("HSET", key, new_field, value)
            self.add_command("HDEL", key, old_field)

    def convert_list(self, key: str, converter: Converter) -> None:
        """Convert each packed item of a list."""
        for start in count(0, _READ_COUNT):
            stop = start + _READ_COUNT - 1
            items = execute_command(self._connection, "LRANGE", _encode_key(key), start, stop)
            for index, packed in enumerate(items, start):
                self.add_command("LSET", key, str(index), pack(converter(unpack(packed))))
            if len(items) < _READ_COUNT:
                return

    def complete_migration(self) -> None:
        """Lift the fence. The farm record and the format change in one batch."""
        self.flush()
        migration = self._migration
        if farm := execute_command(self._connection, "HGET", "farm:meta", FENCED_FARM_FIELD):
            self._commands = [
                ("HSET", "farm:meta", migration.new_farm_field, farm, "format", str(migration.target_format)),
                ("HDEL", "farm:meta", FENCED_FARM_FIELD),
            ]
            self.flush()

    def _scan_keys(self, *command: str | bytes, pattern: str = "*") -> Iterator[Any]:
        cursor = None
        while cursor != 0:
            options = ("MATCH", pattern, "COUNT", _READ_COUNT)
            cursor, page = execute_command(self._connection, *command, cursor or 0, *options)
            yield page


def _encode_key(key: str) -> bytes:
    return key.encode(errors="surrogateescape")
