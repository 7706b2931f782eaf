"""`--skip-done`: compares the files that earlier attempts named with their current state.

This runs in the client, because the service never opens a user's paths.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from farm.model import limits
from farm.model.command.named_paths import PATTERN_PREFIX, PathFinder, Role
from farm.model.command.programs import Programs, read_script
from farm.model.file_records import DIRECTORY_SIZE, Change, FileRecord, FileState, hash_text, read_state
from farm.model.job.context import select_basic_variables
from farm.model.job.spec import JobSpec, StepSpec
from farm.protocol.reuse import ReuseCandidate, StepCandidates

_CLOCK_TOLERANCE_MICROSECONDS = 50_000


def _create_path_finder(job: JobSpec, step: StepSpec) -> PathFinder:
    environment = select_basic_variables(job.environment) if step.launch.clean_env else job.environment
    return PathFinder(step.launch, step.launch.script, environment)


def read_identifiers(job: JobSpec, step: StepSpec, programs: Programs) -> frozenset[str]:
    """Return every word in the step's command and scripts that could be the name of a variable."""
    launch, point = step.launch, step.sweep.get_point(0)
    paths = _create_path_finder(job, step).find_paths(launch.compile_invocation(0)(*point), 0, point[0])
    scripts = [str(program["path"]) for program in programs.values()]
    scripts += (path for path, role in paths.items() if role is Role.INPUT)
    texts = [*launch.command, launch.shell or "", os.fsdecode(launch.script or b"")]
    texts += (read_script(path, limits.SCRIPT_BYTES, require_shebang=False) for path in scripts)
    return frozenset(re.findall(r"\w+", " ".join(texts)))


def check_candidates(
    job: JobSpec, step: StepSpec, history: StepCandidates
) -> dict[int, tuple[int, str | None]]:
    """Check the files of each candidate, and return the step's `ReuseInput.file_checks`."""
    finder, checker = _create_path_finder(job, step), _FileChecker(history)
    # An output path may contain the id of the job that ran the task.
    compile_invocation = cache(step.launch.compile_invocation)
    checks = {}
    for candidate in history.candidates:
        index, params = step.sweep.get_point(candidate.ordinal)
        invocation = compile_invocation(candidate.job_id)(index, params)
        paths = finder.find_paths(invocation, candidate.ordinal, index)
        # The earlier job may not have declared these files, and then its records do not show their absence.
        declared_paths = (*invocation.input_files, *invocation.output_files)
        missing = (f"{path} is missing" for path in declared_paths if not os.path.exists(path))
        checks[candidate.ordinal] = (
            candidate.claimed,
            next(missing, None) or checker.find_change(paths, candidate),
        )
    return checks


class _DirectoryChanges(NamedTuple):
    """Change times in microseconds: of every entry, ascending, and the latest outside the earlier jobs."""

    timestamps: list[float]
    latest_external: float


class _FileChecker:
    """Compares the file records of one step's candidates with the file system.

    A file that changed while an attempt ran is either its output or an input that a user edited. It counts
    as an output only if the syntax or the history of the step shows that the command writes it.
    """

    def __init__(self, history: StepCandidates) -> None:
        self._history = history
        self._directories: dict[str, _DirectoryChanges | None] = {}

    def find_change(self, paths: Mapping[str, Role], candidate: ReuseCandidate) -> str | None:
        """Return the reason why `candidate`, which named `paths`, is stale, or None."""
        records = {fields[0]: FileRecord(*fields) for fields in candidate.files}
        for path, role in paths.items():
            state = read_state(path, role)
            record = records.pop(hash_text(path), None) if records else None
            if record and state:
                difference = self._compare_state(path, role, record, state, candidate)
            else:
                difference = "is missing" if record else "is new" if state else None
            if difference:
                return f"{path.removeprefix(PATTERN_PREFIX)} {difference}"
        return "it named a path that resolves differently on this host" if records else None

    def _compare_state(
        self, path: str, role: Role, record: FileRecord, state: FileState, candidate: ReuseCandidate
    ) -> str | None:
        is_same = record.signature == state.signature
        if state.size == DIRECTORY_SIZE:
            return self._compare_directory(path, candidate) if is_same else "has changed"
        if record.change == Change.MODIFIED and role < Role.APPEND:
            known_output = record.path_hash in (
                self._history.created_paths if role is Role.INPUT else self._history.output_paths
            )
            if not known_output:
                return "changed while the task ran"
        is_log = role is Role.APPEND or (
            record.change != Change.NONE and record.path_hash in self._history.shared_paths
        )
        return None if is_same or (is_log and state.size >= record.size) else "has changed"

    def _compare_directory(self, path: str, candidate: ReuseCandidate) -> str | None:
        """Compare timestamps, since the node cannot afford to read a whole tree for each attempt."""
        if path not in self._directories:
            self._directories[path] = self._scan_directory(path)
        if (changes := self._directories[path]) is None:
            return f"is unreadable or has over {limits.COMPARED_DIRECTORY_ENTRIES:,} entries"
        start, end = candidate.start, candidate.end + _CLOCK_TOLERANCE_MICROSECONDS
        timestamps = changes.timestamps
        # If the task wrote to the directory, so may the other tasks of its job.
        is_output = bisect_left(timestamps, start - _CLOCK_TOLERANCE_MICROSECONDS) < bisect_left(
            timestamps, end
        )
        return "has changed" if (changes.latest_external if is_output else timestamps[-1]) > start else None

    def _scan_directory(self, path: str) -> _DirectoryChanges | None:
        try:
            timestamps, pending = [os.stat(path).st_ctime_ns / 1000], [path]
            while pending:
                with os.scandir(pending.pop()) as entries:
                    for entry in entries:
                        timestamps.append(entry.stat(follow_symlinks=entry.is_file()).st_ctime_ns / 1000)
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(entry.path)
                        if len(timestamps) > limits.COMPARED_DIRECTORY_ENTRIES:
                            return None
        except OSError:
            return None
        timestamps.sort()
        external = (timestamp for timestamp in reversed(timestamps) if not self._is_during_job(timestamp))
        return _DirectoryChanges(timestamps, next(external, 0))

    def _is_during_job(self, timestamp: float) -> bool:
        return any(
            start - _CLOCK_TOLERANCE_MICROSECONDS <= timestamp <= end
            for start, end in self._history.job_intervals
        )
