"""Adapt a submitter's environment to this node, and add the variables that confine a task to its share."""

import os
from collections.abc import Mapping

from farm.model.job.context import GPU_VISIBILITY_VARIABLES

TEMPORARY_VARIABLES = ("TMPDIR", "TMP", "TEMP")
_HOST_VARIABLES = ("HOSTTYPE", "MACHTYPE", "OSTYPE", "XDG_RUNTIME_DIR", *GPU_VISIBILITY_VARIABLES)
"""On another host, these have the node's value or none."""
_SESSION_VARIABLES = (
    *("SSH_AUTH_SOCK", "SSH_AGENT_PID", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "GPG_TTY"),
    *("DBUS_SESSION_BUS_ADDRESS", "WAYLAND_DISPLAY", "XDG_SESSION_ID", "TMUX", "TMUX_PANE", "STY"),
)
"""These name sockets, terminals and processes of the submitter's host."""
_LOCAL_DISPLAYS = (":", "unix:", "localhost:")
_NO_MPI_BINDING = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",  # Open MPI 4
    "PRTE_MCA_hwloc_default_binding_policy": "none",  # Open MPI 5
}


def is_usable_directory(path: str) -> bool:
    """Return True if this process can create files in `path`."""
    return os.access(f"{path}/.", os.W_OK | os.X_OK)


def choose_temporary_directory(preferred: str | None = None) -> str:
    """Return the first usable one of `preferred`, the node's TMPDIR and the system's directories."""
    candidates = (preferred, os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm")
    return next(
        (path for path in candidates if path and path[0] == "/" and is_usable_directory(path)), "/tmp"
    )


def localize_environment(submitted: Mapping[str, str], submit_host: str, host: str) -> dict[str, str]:
    """Return `submitted` with the values that describe `submit_host` replaced by those of `host`."""
    variables = dict(submitted)
    if "HOSTNAME" in variables:
        variables["HOSTNAME"] = host
    if submit_host != host:
        # csh and zsh put the host name in HOST, but conda's compilers put a target triplet there.
        if variables.get("HOST", "").partition(".")[0] == submit_host.partition(".")[0]:
            variables["HOST"] = host
        if variables.get("DISPLAY", "").startswith(_LOCAL_DISPLAYS):
            del variables["DISPLAY"]
        for name in _SESSION_VARIABLES:
            variables.pop(name, None)
        for name in _HOST_VARIABLES:
            if variables.pop(name, None) is not None and name in os.environ:
                variables[name] = os.environ[name]
    for name in TEMPORARY_VARIABLES:
        if variables.get(name, "").startswith("/"):
            variables[name] = choose_temporary_directory(variables[name])
    return variables


def get_cpu_defaults(cpu_count: int, slot_count: int) -> dict[str, str]:
    """Return the variables that keep a task with `cpu_count` slots off the CPUs of other tasks."""
    # Every mpirun binds its ranks from CPU 0 upwards, which is right only if it has the whole machine.
    shares_machine = cpu_count < max(slot_count, os.cpu_count() or 1)
    return {"OMP_NUM_THREADS": str(cpu_count)} | (_NO_MPI_BINDING if shares_machine else {})
