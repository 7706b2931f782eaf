"""What the providers for batch schedulers share: job names, job scripts and finding the real commands."""

import math
import os
import pwd
import shlex
import shutil
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress

from farm.embedded.settings import get_farm_home, open_private, write_private
from farm.isolation import SHIM_MARKER, get_installation_path
from farm.model.digests import compute_digest
from farm.model.pools import TOKEN_LENGTH, PoolAllocation
from farm.server.autoscaling.provider import Provider, ProviderError, ProviderJob

_SHIM_HEADER_BYTES = 512


def get_user_name() -> str:
    """Return the name of the account that submits the jobs."""
    return pwd.getpwuid(os.geteuid()).pw_name


def format_walltime(seconds: float) -> str:
    """Format a time limit as HH:MM:SS, which all schedulers accept."""
    minutes, second = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{second:02}"


def find_scheduler_command(name: str, search_path: str) -> str:
    """Return the first executable `name` on `search_path` that is not one of farm's shims."""
    for directory in filter(os.path.isabs, search_path.split(os.pathsep)):
        if path := shutil.which(name, path=directory):
            with suppress(PermissionError), open(path, "rb") as file:
                if SHIM_MARKER.encode() in file.read(_SHIM_HEADER_BYTES):
                    continue
            return path
    raise ProviderError(f"{name} is not on PATH, or only as farm's own shim")


class BatchProvider(Provider):
    """Submits one single-host job for each node. The job's name identifies it, even if its id is lost."""

    poll_intervals = (5, 30)
    start_timeout_states = ("starting",)

    @abstractmethod
    def submit_script(self, job_name: str, log_path: str, script: str) -> str:
        """Submit `script`, and return the job's id."""

    @abstractmethod
    def read_queue(self) -> Iterator[tuple[str, ProviderJob]]:
        """Yield the name and status of the jobs that have not ended. It may include other users' jobs."""

    def run_scheduler_command(self, name: str, *arguments: str, stdin: str = "") -> str:
        """Run the scheduler's command `name`, and return its stdout."""
        environment = self.build_environment()
        path = find_scheduler_command(name, environment.get("PATH", os.defpath))
        return self.run_command(name, [path, *arguments], environment, directory=self.directory, stdin=stdin)

    def _get_job_name_prefix(self) -> str:
        # With the token, a name has 15 characters, which is the limit of older PBS versions.
        return "farm" + compute_digest(f"{self.store_identity} {self.options.name}".encode())[:5]

    def _build_script(self, allocation: PoolAllocation) -> str:
        variables = {"FARM_HOME": str(get_farm_home())}
        if installed := get_installation_path():
            variables["PYTHONPATH"] = os.pathsep.join(installed)
        # The scheduler chooses the devices. Without --gpus, the host's devices belong to other jobs.
        gpus = self.options.node.gpus
        devices = '"${CUDA_VISIBLE_DEVICES:-$declared_gpus}"' if gpus else "''"
        url_file = shlex.quote(str(self.get_path(allocation.node, "url")))
        command = self.build_node_command(allocation, with_gpus=False)
        lines = [
            "#!/bin/sh",
            *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
            *([f"declared_gpus={shlex.quote(','.join(gpus))}"] if gpus else []),
            f"exec {command} --gpus={devices} --url-file {url_file}",
        ]
        return "\n".join(lines) + "\n"

    def submit_job(self, allocation: PoolAllocation) -> str:
        # Schedulers may show a job's script and environment to other users, so the URL is in a private file.
        write_private(self.get_path(allocation.node, "url"), self.url + "\n")
        log_path = self.get_path(allocation.node, "log")
        open_private(log_path).close()
        job_name = self._get_job_name_prefix() + allocation.node[-TOKEN_LENGTH:]
        return self.submit_script(job_name, str(log_path), self._build_script(allocation))

    def list_jobs(self, allocations: Sequence[PoolAllocation]) -> dict[str, ProviderJob]:
        prefix = self._get_job_name_prefix()
        return {
            f"{self.options.name}-{name.removeprefix(prefix)}": job
            for name, job in self.read_queue()
            if name.startswith(prefix)
        }

    def release_allocation(self, allocation: PoolAllocation) -> None:
        self.get_path(allocation.node, "url").unlink(missing_ok=True)
