"""The resource limits that the embedded farm inherits from the process that starts it.

An unprivileged process can neither raise a hard limit nor lower its niceness. If a later caller has higher
limits, it therefore restarts the farm. Running tasks are not interrupted.
"""

import json
import os
import resource
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from farm.embedded.settings import write_private
from farm.model.job.context import GPU_VISIBILITY_VARIABLES, RESOURCE_LIMITS, get_submitter

_FILE_NAME = "allowance.json"


class InheritedLimits(NamedTuple):
    """The hard limits, niceness, CPU affinity and visible GPUs of a farm's processes."""

    hard_limits: dict[str, int]
    niceness: int
    cpus: list[int]
    gpu_variables: dict[str, str]
    explicit: bool
    """True if `farm up` set `cpus` and `gpu_variables`, in which case a submission does not extend them."""

    def save(self, home: Path) -> None:
        """Record these as the limits of the farm in `home`."""
        write_private(home / _FILE_NAME, json.dumps(self._asdict()))

    @contextmanager
    def apply_to_children(self, environment: Mapping[str, str]) -> Iterator[dict[str, str]]:
        """Apply `cpus` to processes started in the block, and yield `environment` with `gpu_variables`."""
        others = {name: value for name, value in environment.items() if name not in GPU_VISIBILITY_VARIABLES}
        own_cpus = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self.cpus)
        try:
            yield others | self.gpu_variables
        finally:
            os.sched_setaffinity(0, own_cpus)


def get_current_limits(*, explicit: bool) -> InheritedLimits:
    """Return the limits that a farm started by this process would inherit."""
    return InheritedLimits(
        {name: resource.getrlimit(number)[1] for name, number in RESOURCE_LIMITS.items()},
        os.getpriority(os.PRIO_PROCESS, 0),
        sorted(os.sched_getaffinity(0)),
        {name: os.environ[name] for name in GPU_VISIBILITY_VARIABLES if name in os.environ},
        explicit,
    )


def find_higher_limits(home: Path) -> InheritedLimits | None:
    """Return the limits to restart the farm in `home` with, or None if its own suffice for this process."""
    try:
        running = InheritedLimits(**json.loads((home / _FILE_NAME).read_text()))
    except FileNotFoundError:
        return None
    own = get_current_limits(explicit=running.explicit)
    cpus, gpu_variables = running.cpus, running.gpu_variables
    if not running.explicit:
        cpus = sorted({*cpus, *own.cpus})
        gpu_variables = {name: value for name, value in gpu_variables.items() if name in own.gpu_variables}
    is_limited = (
        own.niceness < running.niceness
        or any(
            soft > running.hard_limits.get(name, soft) for name, soft in get_submitter().soft_limits.items()
        )
        or (cpus, gpu_variables) != (running.cpus, running.gpu_variables)
    )
    return own._replace(cpus=cpus, gpu_variables=gpu_variables) if is_limited else None
