"""Keep disk space free for the embedded store, since Redis exits when it cannot sync a write."""

import contextlib
import os
from pathlib import Path

from farm.embedded import storage
from farm.embedded.settings import open_private

_MARGIN = 128 * 2**20
# The `farm:full` key must survive a delayed check, but expire after a restore or if the supervisor dies.
_FULL_KEY_TTL_SECONDS = 20


class DiskMonitor:
    """Refuse new jobs while the disk is nearly full, and delete a reserve file when space runs out."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._reserve = directory / "reserve"
        self._marked_full = False

    def check(self) -> None:
        """Measure the free space, and set or delete the `farm:full` key accordingly."""
        with contextlib.suppress(OSError):
            if self._is_nearly_full():
                reason = (
                    f"the disk under {self._directory} is nearly full."
                    " Free some space there, for example with `farm purge`."
                )
                storage.send_command("SET", "farm:full", reason, "EX", str(_FULL_KEY_TTL_SECONDS))
                self._marked_full = True
            elif self._marked_full:
                self._marked_full = storage.send_command("DEL", "farm:full") not in ("0", "1")

    def release_reserve(self) -> None:
        """Delete the reserve file."""
        self._reserve.unlink(missing_ok=True)

    def _is_nearly_full(self) -> bool:
        """Return True if the disk is nearly full. Also create or delete the reserve file as space allows."""
        disk = os.statvfs(self._directory)
        free, margin = disk.f_bavail * disk.f_frsize, min(_MARGIN, disk.f_blocks * disk.f_frsize // 10)
        reserve = margin // 2
        has_reserve = self._reserve.exists() and self._reserve.stat().st_size > 0
        if has_reserve and free < reserve // 2:
            self.release_reserve()
        elif not has_reserve and free > margin + reserve:
            with open_private(self._reserve) as file, contextlib.suppress(OSError):
                os.posix_fallocate(file.fileno(), 0, reserve)
        # An AOF rewrite writes a new base file before it deletes the old one.
        base = sum(path.stat().st_size for path in self._directory.glob("appendonlydir/*.base.*"))
        return free < margin + base
