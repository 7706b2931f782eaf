"""What the store's records show about whether a successful attempt is still valid for `--skip-done`.

The client compares the files themselves, in `farm.client.file_checks`.
"""

from collections.abc import Sequence

from farm.model.command.programs import Programs
from farm.model.file_records import Change
from farm.model.job.context import select_basic_variables
from farm.model.job.spec import JobSpec, StepSpec
from farm.service.selection_reader import StepSelection
from farm.store import blobs
from farm.store.packing import unpack

_SHELL_MAINTAINED_VARIABLES = frozenset(["_", "PWD", "OLDPWD", "SHLVL"])


class ContextCheck:
    """Compares the programs and inherited variables of a new step with those of earlier steps."""

    def __init__(self, job: JobSpec, step: StepSpec, programs: Programs, identifiers: frozenset[str]) -> None:
        self._launch, self._programs, self.identifiers = step.launch, programs, identifiers
        self._environment = (
            select_basic_variables(job.environment) if step.launch.clean_env else job.environment
        )

    def find_change(self, source: StepSelection) -> str | None:
        """Return the reason why no task of `source` can be reused, or None."""
        stored = source.detail.stored
        if "programs" not in stored:
            return f"job {source.job.status.job} has no record of its programs and files"
        for word in self._programs | stored["programs"]:
            if stored["programs"].get(word) != self._programs.get(word):
                return f"the program {word} has changed"
        previous = unpack(blobs.fetch_blob(source.connection, stored["environment"]))
        changed = {name for name, _ in previous.items() ^ self._environment.items()}
        changed -= self._launch.env.keys() | _SHELL_MAINTAINED_VARIABLES
        if referenced := changed & self.identifiers:
            return f"the variable {min(referenced)} has changed"
        return None


class FileHistory:
    """Classifies paths, by their hashes, from the file records of one step's earlier attempts."""

    def __init__(self) -> None:
        self.created: set[int] = set()
        self.shared: set[int] = set()
        self._unchanged: set[int] = set()
        self._rewritten: set[int] = set()
        self._first_write: dict[int, tuple[int, int]] = {}
        """For each path hash, the task and the resulting signature of the first write that was read."""

    def add_attempt(self, task_hash: int, files: Sequence[Sequence[int]], *, succeeded: bool) -> None:
        """Add an attempt to the history. `task_hash` is equal for attempts with equal parameters."""
        for path_hash, change, signature, _ in files:
            if change == Change.NONE:
                if succeeded:
                    self._unchanged.add(path_hash)
                continue
            if change == Change.CREATED:
                self.created.add(path_hash)
            first_task, first_signature = self._first_write.setdefault(path_hash, (task_hash, signature))
            if first_task != task_hash:
                self.shared.add(path_hash)
            if first_signature != signature:
                self._rewritten.add(path_hash)

    def _is_output(self, path_hash: int) -> bool:
        return path_hash in self.created or (
            path_hash in self._rewritten and path_hash not in self._unchanged
        )

    def get_outputs(self) -> frozenset[int]:
        """Return the paths that the command is known to write."""
        return frozenset(filter(self._is_output, self._first_write))

    def needs_older_attempts(self) -> bool:
        """Return True if older attempts could show that a modified file is an output."""
        return not all(map(self._is_output, self._first_write))
