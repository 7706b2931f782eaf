"""Record the state of the files that tasks name, for a later `--skip-done`."""

import os
from collections.abc import Sequence

from farm.model.command.launch import Launch
from farm.model.command.named_paths import PathFinder
from farm.model.file_records import Snapshot
from workers.runner.code_version import read_code_version
from workers.runner.program import PendingAttempt, Program


class FileTracker:
    """Take a snapshot of each task's named paths before the task starts."""

    def __init__(self) -> None:
        self._launch: Launch | None = None
        self._finder: PathFinder
        self._snapshots: dict[int, Snapshot] = {}

    def prepare(self, program: Program, attempts: Sequence[PendingAttempt]) -> None:
        """Take the snapshots of a whole batch, which is faster than taking each between two tasks."""
        self._snapshots = {attempt.ordinal: self._create_snapshot(program, attempt) for attempt in attempts}
        # A batch starts within milliseconds, so its tasks share one reading of the code's version.
        versions = {
            directory: read_code_version(program.launch, program.code_paths, directory)
            for directory in {attempt.invocation.cwd for attempt in attempts}
        }
        for attempt in attempts:
            attempt.code = versions[attempt.invocation.cwd]

    def take_snapshot(self, program: Program, attempt: PendingAttempt) -> Snapshot:
        """Return the snapshot that `prepare` took for `start`, or a new one."""
        snapshot = self._snapshots.pop(attempt.ordinal, None) if program.launch is self._launch else None
        return snapshot or self._create_snapshot(program, attempt)

    def _create_snapshot(self, program: Program, attempt: PendingAttempt) -> Snapshot:
        if program.launch is not self._launch:
            environment = dict(os.fsdecode(entry).partition("=")[::2] for entry in program.environment)
            self._launch, self._finder = (
                program.launch,
                PathFinder(program.launch, program.script, environment),
            )
        return Snapshot(self._finder.find_paths(attempt.invocation, attempt.ordinal, attempt.index))
