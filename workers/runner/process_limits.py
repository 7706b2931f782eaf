"""Give a task its submitter's soft resource limits and niceness, as far as the node's own allow.

A runner applies to itself the limits that it can work under, and tasks inherit them through vfork for free.
Lower limits and a higher niceness, which cannot be undone, are set in a forked child before exec.
"""

import os
import resource
from collections.abc import Callable, Mapping
from functools import partial

from farm.model.job.context import RESOURCE_LIMITS, Submitter

_RUNNER_MINIMUMS = {
    "as": resource.RLIM_INFINITY,
    "cpu": resource.RLIM_INFINITY,
    "data": resource.RLIM_INFINITY,
    "fsize": resource.RLIM_INFINITY,
    "nofile": 256,
    # It counts all the threads of the user, and a runner that cannot fork drains its node.
    "nproc": 4096,
    "stack": 2 << 20,
}
"""The lowest soft limits that a runner lowers its own to. Any value of the other resources is harmless."""


class ProcessLimits:
    """The limits of this runner, which follow those of the step that it runs."""

    def __init__(self) -> None:
        self._initial = {name: resource.getrlimit(number)[0] for name, number in RESOURCE_LIMITS.items()}
        self._niceness = os.getpriority(os.PRIO_PROCESS, 0)
        self._applied: Mapping[str, int] = self._initial

    def apply(self, submitter: Submitter) -> None:
        """Set the limits of this process that tasks of `submitter` inherit."""
        if submitter.soft_limits != self._applied:
            self._applied = submitter.soft_limits
            _set_soft_limits(self._initial | self._select_limits(submitter, inheritable=True))

    def get_preexec(self, submitter: Submitter) -> Callable[[], None] | None:
        """Return a function that sets in a child what `apply` leaves out, or None if there is nothing."""
        soft_limits = self._select_limits(submitter, inheritable=False)
        increment = 0 if submitter.niceness is None else max(0, submitter.niceness - self._niceness)
        return partial(_limit_child, soft_limits, increment) if soft_limits or increment else None

    def _select_limits(self, submitter: Submitter, *, inheritable: bool) -> dict[str, int]:
        return {
            name: soft
            for name, soft in submitter.soft_limits.items()
            if name in self._initial
            and (soft >= min(self._initial[name], _RUNNER_MINIMUMS.get(name, 0))) == inheritable
        }


def _set_soft_limits(soft_limits: Mapping[str, int]) -> None:
    for name, soft in soft_limits.items():
        hard = resource.getrlimit(RESOURCE_LIMITS[name])[1]
        resource.setrlimit(RESOURCE_LIMITS[name], (min(soft, hard), hard))


def _limit_child(soft_limits: Mapping[str, int], nice_increment: int) -> None:
    os.nice(nice_increment)
    _set_soft_limits(soft_limits)
