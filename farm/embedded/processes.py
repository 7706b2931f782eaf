"""Identify and signal processes that are not children of this one, safely against pid reuse."""

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

POLL_SECONDS = 0.01


class Process(NamedTuple):
    """A process on this host, which may have exited."""

    pid: int
    start_id: str

    @classmethod
    def from_pid(cls, pid: int) -> Process:
        """Return the process that currently has `pid`."""
        return cls(pid, _read_start_id(pid) or "ended")

    @classmethod
    def from_pid_file(cls, home: Path, role: str) -> Process:
        """Return the process in the pid file for `role`, or a dead one if there is no such file."""
        try:
            pid, start_id = (home / f"{role}.pid").read_text().split()
            return cls(int(pid), start_id)
        except FileNotFoundError, ValueError:
            return cls(0, "ended")

    def write_pid_file(self, home: Path, role: str) -> None:
        """Write the pid file for `role`. It needs no fsync, since no process survives a reboot."""
        temporary_file = home / f"{role}.pid.new"
        temporary_file.write_text(f"{self.pid}\n{self.start_id}\n")
        temporary_file.replace(home / f"{role}.pid")

    @property
    def alive(self) -> bool:
        """Whether the process is still running."""
        return _read_start_id(self.pid) == self.start_id

    def send(self, number: signal.Signals) -> None:
        """Send the signal `number`, unless the process has exited."""
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds` for the process to exit, and return True if it has."""
        deadline = time.monotonic() + seconds
        while self.alive:
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def stop(self, number: signal.Signals, timeout: float) -> None:
        """Send the signal `number`, and SIGKILL if the process has not exited after `timeout` seconds."""
        self.send(number)
        self.send(signal.SIGCONT)
        if not self.wait(timeout):
            self.send(signal.SIGKILL)
            self.wait(10)


def _read_start_id(pid: int) -> str | None:
    """Return the boot id and start tick of `pid`, or None if it has exited or is a zombie.

    Unlike psutil's `create_time`, the value does not change when the wall clock is set, so it can be saved.
    """
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    state, threads, ticks = fields[0], int(fields[17]), int(fields[19])
    # The main thread shows as a zombie while other threads are still exiting and holding file locks.
    if state in (b"Z", b"X") and threads <= 1:
        return None
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}@{ticks}"
