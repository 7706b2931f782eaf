"""Staging the tasks that a new job reuses from earlier jobs, before Lua copies them into its steps."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import batched, chain

from farm.store.connection import StoreConnection
from farm.store.packing import pack
from farm.store.scripts import PAGE_SIZE
lazy from farm.store.schema.messages import StagedReuse

_CHUNK_BYTES = 256 * 1024
_CHUNKS_PER_COMMAND = 16


@dataclass
class Reused:
    """The tasks of one step that need not run."""

    entries: dict[int, tuple[bytes, ...]] = field(default_factory=dict)
    """By ordinal: the record, from `pack_reused_attempt`, and the result if there is one."""
    source_jobs: set[int] = field(default_factory=set)
    """The jobs that ran them, and hold their logs."""
    outdated: int = 0
    """Tasks that succeeded before, but depend on newer work."""
    run_reasons: dict[int, str] = field(default_factory=dict)
    """By ordinal: why a task that has an earlier run is not reused."""

    @property
    def size(self) -> int:
        """The total size of the entries, in bytes."""
        return sum(map(len, chain.from_iterable(self.entries.values())))


def _pack_chunks(reused: Reused) -> Iterator[bytes]:
    chunk: list[tuple[object, ...]] = []
    page = size = 0
    for ordinal in sorted(reused.entries):
        if chunk and (ordinal // PAGE_SIZE != page or size > _CHUNK_BYTES):
            yield pack(chunk)
            chunk, size = [], 0
        entry, page = reused.entries[ordinal], ordinal // PAGE_SIZE
        chunk.append((ordinal, *entry))
        size += sum(map(len, entry))
    yield pack(chunk)


def stage_reused_tasks(connection: StoreConnection, reused: Reused) -> StagedReuse:
    """Store the tasks under a key that expires unless a submission uses it, and return its description."""
    key, count = f"farm:reuse:{os.urandom(12).hex()}", 0
    for batch in batched(enumerate(_pack_chunks(reused)), _CHUNKS_PER_COMMAND, strict=False):
        connection.execute_command("HSET", key, *chain.from_iterable(batch))
        if not count:
            connection.execute_command("EXPIRE", key, 3600)
        count += len(batch)
    return {"key": key, "chunk_count": count, "source_jobs": sorted(reused.source_jobs)}
