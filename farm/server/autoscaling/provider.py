"""The interface of a provider, and the parts that all providers share."""

import os
import shlex
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from farm.embedded.background import read_log_tail
from farm.errors import FarmError
from farm.isolation import get_python_flags
from farm.model.pools import DEFAULT_IDLE_EXIT, PoolAllocation, PoolOptions

COMMAND_TIMEOUT = 60
_MAX_ERROR_LENGTH = 500


class ProviderError(FarmError):
    """A provider's command could not be run, or has failed."""


class ProviderJob(NamedTuple):
    """An allocation that has not ended, as its provider reports it.

    `detached` means that the provider cannot observe it, so only its node shows whether it is alive.
    """

    job_id: str | None
    state: Literal["pending", "running", "detached", "error"]


@dataclass(frozen=True)
class Provider(ABC):
    """Starts, lists and releases the allocations of one pool. Its methods raise ProviderError or OSError."""

    options: PoolOptions
    url: str
    directory: Path
    """The private directory for the files of the pool's allocations."""
    store_identity: str

    poll_intervals: ClassVar[tuple[float, float]]
    """The seconds between calls of `list_jobs`: while a change is expected, and otherwise."""
    start_timeout_states: ClassVar[tuple[str, ...]]
    """The states in which an allocation's node must register within the start timeout."""

    @abstractmethod
    def submit_job(self, allocation: PoolAllocation) -> str | None:
        """Request the allocation, and return the scheduler's job id if there is one."""

    @abstractmethod
    def list_jobs(self, allocations: Sequence[PoolAllocation]) -> dict[str, ProviderJob]:
        """Return the pool's jobs by node name, including those whose submission was not confirmed."""

    @abstractmethod
    def cancel_job(self, node_name: str, job: ProviderJob) -> None:
        """Terminate a job that `list_jobs` has returned."""

    @abstractmethod
    def release_allocation(self, allocation: PoolAllocation) -> None:
        """Clean up after an allocation whose job has ended."""

    def can_cancel(self, job: ProviderJob) -> bool:
        """Return whether cancelling `job` prevents its node from starting."""
        return True

    def get_path(self, node_name: str, extension: str) -> Path:
        """Return the path of one of an allocation's files."""
        return self.directory / f"{node_name}.{extension}"

    def delete_files(self, node_name: str) -> None:
        """Delete the files of an allocation whose submission has failed."""
        for path in self.directory.glob(f"{node_name}.*"):
            path.unlink(missing_ok=True)

    def describe_exit(self, node_name: str) -> str:
        """Return the end of the allocation's log, as a suffix for an error message."""
        path = self.get_path(node_name, "log")
        return "".join(f": {line[-_MAX_ERROR_LENGTH:]} (see {path})" for line in read_log_tail(path)[-1:])

    def build_environment(self) -> dict[str, str]:
        """Return the environment of the provider's commands, which does not contain the URL."""
        inherited = {name: value for name, value in os.environ.items() if name != "FARM_URL"}
        return inherited | self.options.environment

    def build_node_command(self, allocation: PoolAllocation, *, with_gpus: bool = True) -> str:
        """Return the shell line that runs the allocation's node in the foreground."""
        node = self.options.node
        durations = {
            "--lifetime": self.options.lifetime,
            "--idle-exit": None if allocation.is_permanent else node.idle_exit or DEFAULT_IDLE_EXIT,
            "--ship-timeout": node.ship_timeout,
        }
        words = [sys.executable, get_python_flags(), "-m", "farm", "node", "start"]
        words += ["--name", allocation.node, "--slots", str(node.slots)]
        words += [f"--group={group}" for group in node.groups]
        words += [f"--resource={name}={count}" for name, count in node.resources.items()]
        words += [f"--mem={node.mem}B"] if node.mem else []
        words += [f"--gpus={','.join(node.gpus)}"] if with_gpus and node.gpus is not None else []
        words += [f"{flag}={seconds:.3f}s" for flag, seconds in durations.items() if seconds is not None]
        return shlex.join(words)

    def run_command(
        self,
        label: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        directory: Path | str,
        stdin: str = "",
    ) -> str:
        """Run `command` and return its stdout. `label` names it in error messages."""
        try:
            result = subprocess.run(
                command,
                input=stdin,
                capture_output=True,
                errors="surrogateescape",
                env=environment,
                cwd=directory,
                timeout=COMMAND_TIMEOUT,
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            raise ProviderError(f"{label} timed out after {COMMAND_TIMEOUT} s") from None
        if result.returncode:
            output = " ".join((result.stderr or result.stdout).split())[-_MAX_ERROR_LENGTH:]
            raise ProviderError(f"{label} exited with code {result.returncode}: {output}".removesuffix(": "))
        return result.stdout
