"""Capture the state that a job inherits from the submitting process: directory, environment and limits."""

import os
import resource
import sys
from collections.abc import Mapping
from functools import lru_cache
from threading import Lock
from typing import NamedTuple

from farm.errors import InputError
from farm.isolation import undo_locale_coercion
from farm.model import limits
from farm.model.units import format_size
from farm.model.values import count_bytes

TASK_VARIABLES = frozenset(
    f"FARM_{name}" for name in ("JOB", "STEP", "INDEX", "ATTEMPT", "NODE", "CPUS", "MEM", "RESULT")
)
"""The environment variables that describe a task to itself."""
_FARM_NAMES = TASK_VARIABLES | {"FARM_RUNNER", "FARM_URL", "_"}
"""The node sets these for each task, and a shell sets `_` to farm's own path. The URL may hold a password."""
_SCHEDULER_VARIABLES: dict[str, tuple[tuple[str, ...], str]] = {
    "FARM_JOB": ((), ""),
    "SGE_TASK_ID": (
        ("SGE_TASK_", "SGE_O_", "SGE_STD", "SGE_JOB_", "SGE_CWD_", "SGE_ACCOUNT", "SGE_BINDING", "SGE_HGR_"),
        "JOB_ID JOB_NAME JOB_SCRIPT NSLOTS NHOSTS NQUEUES QUEUE PE PE_HOSTFILE REQUEST REQNAME RESTARTED "
        "ENVIRONMENT HOSTNAME TMP TMPDIR",
    ),
    "PBS_JOBID": (("PBS_",), "NCPUS ENVIRONMENT TMPDIR"),
    "SLURM_JOB_ID": (("SLURM_", "SLURMD_"), "ENVIRONMENT HOSTNAME"),
    "CCP_JOBID": (("CCP_",), ""),
}
"""The prefixes and names of each scheduler's task variables, keyed by a variable that it always sets."""
_SITE_SETTINGS = frozenset(["SLURM_CONF", "PBS_DEFAULT", "PBS_CONF_FILE", "CCP_SCHEDULER"])
_BASIC_VARIABLES = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TZ")
GPU_VISIBILITY_VARIABLES = (
    "ROCR_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
)
"""In the order in which ROCm applies them: the later ones index what ROCR_VISIBLE_DEVICES selects."""
RESOURCE_LIMITS: dict[str, int] = {
    name.removeprefix("RLIMIT_").lower(): number
    for name, number in vars(resource).items()
    if name.startswith("RLIMIT_") and name != "RLIMIT_OFILE" and sys.platform == "linux"
}
"""The RLIMIT constants by name. It is empty on other systems, whose limits do not apply to Linux nodes."""
_umask_lock = Lock()
# A child forked during `get_umask` would inherit a held lock and the temporary umask.
os.register_at_fork(
    before=_umask_lock.acquire, after_in_parent=_umask_lock.release, after_in_child=_umask_lock.release
)


class Submitter(NamedTuple):
    """The submitting process. The defaults apply to a step that was stored without these fields."""

    host: str | None = None
    niceness: int | None = None
    soft_limits: Mapping[str, int] = {}


def get_submitter() -> Submitter:
    """Return the host, niceness and soft resource limits of this process."""
    soft_limits = {name: resource.getrlimit(number)[0] for name, number in RESOURCE_LIMITS.items()}
    return Submitter(os.uname().nodename, os.getpriority(os.PRIO_PROCESS, 0), soft_limits)


def get_current_directory() -> str:
    """Return the working directory, or raise InputError if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        raise InputError("the current directory no longer exists; change to one that does") from None


def get_umask() -> int:
    """Return the umask. Reading it requires setting it, so it is briefly the restrictive 0o077."""
    with _umask_lock:
        mask = os.umask(0o077)
        os.umask(mask)
    return mask


def select_basic_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `environment` that `--clean-env` keeps."""
    return {name: environment[name] for name in _BASIC_VARIABLES if name in environment}


def get_inherited_environment() -> dict[str, str]:
    """Return the environment without the variables that an enclosing task's scheduler set."""
    # Decoding the environment dominates a small submission, so the result is cached. The private `_data`
    # holds the undecoded entries, which make a cheap cache key.
    return _filter_environment(tuple(getattr(os.environ, "_data", os.environ).items())).copy()


@lru_cache(maxsize=1)
def _filter_environment(entries: tuple[tuple[bytes, bytes], ...]) -> dict[str, str]:
    variables = undo_locale_coercion({os.fsdecode(name): os.fsdecode(value) for name, value in entries})
    prefixes: tuple[str, ...] = ("FARM_PARAM_",)
    names = set(_FARM_NAMES)
    for marker, (scheduler_prefixes, scheduler_names) in _SCHEDULER_VARIABLES.items():
        if marker in variables:
            prefixes += scheduler_prefixes
            names.update(scheduler_names.split(), GPU_VISIBILITY_VARIABLES)
    if variables.get("OMP_NUM_THREADS", "") == variables.get("FARM_CPUS", variables.get("NCPUS")):
        names.add("OMP_NUM_THREADS")
    for name in [name for name in variables if name in names or name.startswith(prefixes)]:
        if name not in _SITE_SETTINGS:
            del variables[name]
    if count_bytes("".join([*variables, *variables.values()])) > limits.ENVIRONMENT_BYTES:
        raise InputError(
            f"the environment is over {format_size(limits.ENVIRONMENT_BYTES)}; "
            "unset its largest variables, or use --clean-env"
        )
    return variables
