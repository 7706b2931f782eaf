"""Turns the items of `ReadOutput` into `Output` records, reading the user's local output files."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing

from farm.display.text import format_count
from farm.errors import MissingOutputError
from farm.model.records import Output
from farm.protocol.output import OutputFile, OutputItem

_BLOCK_BYTES = 1 << 20


def _read_blocks(file: OutputFile) -> Iterator[bytes]:
    # With O_NONBLOCK, opening a FIFO does not wait for a writer.
    descriptor, offset = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK), file.offset
    try:
        while block := os.pread(descriptor, _BLOCK_BYTES, offset):
            offset += len(block)
            yield block
    finally:
        os.close(descriptor)


def read_output(items: Generator[OutputItem | None]) -> Iterator[Output]:
    """Yield all available output, then raise MissingOutputError if some task's output was unavailable."""
    first_error, failed_count, last_failed = "", 0, None
    with closing(items):
        for item in filter(None, items):
            task, error = item.task, item.error
            if item.file:
                try:
                    yield from (Output(task, item.stream, block) for block in _read_blocks(item.file))
                except OSError:
                    error = item.file.error_if_missing
            elif not error:
                yield Output(task, item.stream, item.data)
            if error and last_failed != (key := (task.job, task.step, task.ordinal)):
                first_error = first_error or f"task {task.selector}: {error}"
                failed_count, last_failed = failed_count + 1, key
    if failed_count:
        others = f"\nThe output of {format_count(failed_count - 1, 'more task')} is missing too."
        raise MissingOutputError(first_error + (others if failed_count > 1 else ""))
