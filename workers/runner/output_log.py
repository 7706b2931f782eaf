"""A runner's logs: one file for each job, with the output of its tasks in frames."""

import os

from farm.store.logs import FRAME
from workers.runner.log_files import open_log
from workers.runner.shared_output import write_all

_MAX_OFFSETS = 8


class OutputLog:
    """Append frames to the log of one job at a time."""

    def __init__(self, directory: str, runner: str) -> None:
        self.offsets: dict[str, int] = {}
        """The size of this runner's log for each of the jobs that it most recently wrote output for."""
        self._directory, self._runner = directory, runner
        self._descriptor = -1
        self._job = self._size = 0

    def append(self, job: int, serial: int, ordinal: int, stream: int, data: bytes) -> tuple[int, int]:
        """Append one frame, and return its start and end offsets. Call `close` before `job` changes."""
        if self._descriptor < 0:
            self._descriptor, self._size = open_log(self._directory, job, self._runner)
            self._job = job
        start, frame = self._size, FRAME.pack(stream, serial, ordinal, len(data)) + data
        try:
            write_all(self._descriptor, frame)
        except OSError:
            # A partial frame would make all later frames unreadable.
            os.ftruncate(self._descriptor, start)
            raise
        self._size += len(frame)
        return start, self._size

    def close(self) -> None:
        """Close the open log, if there is one, and record its size in `offsets`."""
        if self._descriptor >= 0:
            descriptor, self._descriptor = self._descriptor, -1
            os.close(descriptor)
            self.offsets.pop(str(self._job), None)
            self.offsets[str(self._job)] = self._size
            if len(self.offsets) > _MAX_OFFSETS:
                del self.offsets[next(iter(self.offsets))]
