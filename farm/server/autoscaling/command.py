"""The provider that runs the user's --start and --stop lines."""

import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

from farm.embedded.settings import open_private
from farm.model.pools import PoolAllocation
from farm.server.autoscaling.provider import Provider, ProviderJob

# Runs the line $1 in the background. The wrapper's stdin is the allocation's locked status file, to which it
# writes its process group and later the line's exit code. The lock is held for as long as the line runs, so
# that a restarted server can tell whether it does.
_WRAPPER = """exec 9<&0 </dev/null; echo $$ >&9
(trap : TERM; /bin/sh -c "$1" 9>&-; echo $? >&9) &"""
# The seconds after which an ending allocation is released although its --start line is still running.
_KILL_TIMEOUT = 60


class CommandProvider(Provider):
    """The --start line either runs for as long as its node does, or exits with code 0 after starting it."""

    poll_intervals = (0, 0)
    start_timeout_states = ("pending",)

    def _build_line_environment(self, allocation: PoolAllocation) -> dict[str, str]:
        return self.build_environment() | {
            "FARM_URL": self.url,
            "FARM_NODE_NAME": allocation.node,
            "FARM_NODE_COMMAND": self.build_node_command(allocation),
        }

    def _get_working_directory(self) -> str:
        directory = self.options.directory
        return directory if directory and os.path.isdir(directory) else str(self.directory)

    def _read_status(self, node_name: str) -> tuple[bool, list[int]]:
        """Return whether the --start line is running, and the numbers in its status file."""
        try:
            with open(self.get_path(node_name, "status")) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    is_running = False
                except BlockingIOError:
                    is_running = True
                return is_running, [int(word) for word in file.read().split()]
        except FileNotFoundError:
            return False, []

    def submit_job(self, allocation: PoolAllocation) -> None:
        with (
            open_private(self.get_path(allocation.node, "status")) as status_file,
            open_private(self.get_path(allocation.node, "log")) as log,
        ):
            fcntl.flock(status_file, fcntl.LOCK_EX)
            subprocess.run(
                ["/bin/sh", "-c", _WRAPPER, "farm-allocation", str(self.options.start)],
                stdin=status_file,
                stdout=log,
                stderr=log,
                env=self._build_line_environment(allocation),
                cwd=self._get_working_directory(),
                start_new_session=True,
            )

    def list_jobs(self, allocations: Sequence[PoolAllocation]) -> dict[str, ProviderJob]:
        jobs = {}
        for allocation in allocations:
            is_running, numbers = self._read_status(allocation.node)
            ignores_signal = (
                allocation.state == "ending" and time.time() - allocation.changed_at > _KILL_TIMEOUT
            )
            has_detached = ignores_signal if is_running else numbers[1:] == [0]
            if has_detached or allocation.server_host != os.uname().nodename:
                jobs[allocation.node] = ProviderJob(None, "detached")
            elif is_running:
                jobs[allocation.node] = ProviderJob(None, "pending")
        return jobs

    def can_cancel(self, job: ProviderJob) -> bool:
        return job.state != "detached" or self.options.stop is not None

    def cancel_job(self, node_name: str, job: ProviderJob) -> None:
        self._signal_start_line(node_name, signal.SIGTERM)

    def _signal_start_line(self, node_name: str, signal_number: int) -> None:
        is_running, numbers = self._read_status(node_name)
        if is_running and numbers:
            with suppress(ProcessLookupError):
                os.killpg(numbers[0], signal_number)

    def describe_exit(self, node_name: str) -> str:
        exit_codes = self._read_status(node_name)[1][1:]
        summary = "".join(f": --start exited with code {code}" for code in exit_codes)
        return summary + super().describe_exit(node_name)

    def release_allocation(self, allocation: PoolAllocation) -> None:
        self._signal_start_line(allocation.node, signal.SIGKILL)
        if self.options.stop is not None:
            self.run_command(
                "--stop",
                ["/bin/sh", "-c", self.options.stop],
                self._build_line_environment(allocation),
                directory=self._get_working_directory(),
            )
        self.get_path(allocation.node, "status").unlink(missing_ok=True)
