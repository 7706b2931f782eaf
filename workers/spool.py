"""The spool: a file on the node that records a runner's reports until the store has committed them.

The file contains the boot id, then (serial, report) entries, then a nil, all in MessagePack. Each claim
overwrites the entries of the previous one, which the store has acknowledged, so the file stays small and is
never truncated.
"""

import errno
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgpack

from farm.store.attempts import Report

_END = msgpack.packb(None)
_PAGE_BYTES = 4096


@cache
def read_boot_id() -> str:
    """Return the kernel's boot id, which changes at every reboot."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


class Spool:
    """Write the spool in a runner's directory."""

    def __init__(self, directory: Path) -> None:
        self._file = os.open(directory / "spool", os.O_WRONLY | os.O_CREAT, 0o600)
        self._pack = msgpack.Packer().pack
        self._start = self._offset = 0
        self._write_entry(self._pack(read_boot_id()))
        self._start = self._offset

    def _write_entry(self, entry: bytes) -> None:
        # SIGKILL can interrupt a write at a page boundary, and stale bytes would then complete the entry. An
        # entry that spans pages therefore starts as a nil, and its first byte is written last.
        spans_pages = self._offset % _PAGE_BYTES + len(entry) >= _PAGE_BYTES
        if os.pwrite(self._file, (_END + entry[1:] if spans_pages else entry) + _END, self._offset) <= len(
            entry
        ):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if spans_pages:
            os.pwrite(self._file, entry[:1], self._offset)
        self._offset += len(entry)

    def rewind(self) -> None:
        """Start a new claim, whose entries overwrite the previous ones."""
        self._offset = self._start

    def add(self, serial: int, report: Report) -> None:
        """Append `report` for the claim `serial`. On return, it survives the death of the runner."""
        self._write_entry(self._pack((serial, report)))

    def sync(self) -> None:
        """Flush the spool to disk, so that it survives a power failure while the store is unreachable."""
        with suppress(OSError):
            os.fsync(self._file)


def read_spool(directory: Path, serial: int) -> tuple[list[Report], bool]:
    """Return the reports of the claim `serial`, and whether they are certainly all that were written."""
    reports: list[Report] = []
    with suppress(OSError, ValueError, TypeError), open(directory / "spool", "rb") as file:
        entries = msgpack.Unpacker(file, use_list=False)
        boot = next(entries, None)
        for entry in entries:
            if entry is None or entry[0] != serial:
                return reports, boot == read_boot_id() and (entry is None or entry[0] < serial)
            reports.append(entry[1])
    return reports, False
