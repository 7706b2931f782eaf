"""Start farm's own processes in the background, and manage their log files."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from farm.embedded.settings import get_farm_home, open_private
from farm.errors import RefusedError
from farm.isolation import get_installation_path
from farm.model.job.context import TASK_VARIABLES

_LOG_BYTES = 10 * 2**20
_TAIL_BYTES = 8192
_REMOVED_PREFIXES = ("CELERY_", "PYTHON", "FARM_PARAM_")
_INSTALLATION_VARIABLES = {"PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYTHONDONTWRITEBYTECODE"}


def build_module_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs `module`. -P keeps modules in the current directory from shadowing it."""
    return [sys.executable, "-P", "-m", module, *arguments]


def build_daemon_environment() -> dict[str, str]:
    """Return this process's environment without the variables that would affect Celery, Python or farm."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _INSTALLATION_VARIABLES
        or not (name.startswith(_REMOVED_PREFIXES) or name in TASK_VARIABLES)
    }
    if installed := get_installation_path():
        environment["PYTHONPATH"] = os.pathsep.join(installed)
    return {**environment, "FARM_HOME": str(get_farm_home())}


def start_daemon(command: Sequence[str], environment: Mapping[str, str], log: Path) -> int:
    """Start `command` as a daemon in a new session, with its output in `log`. Return its pid."""
    with open_log(log) as output:
        launcher = subprocess.run(
            [sys.executable, "-P", "-S", str(Path(__file__).with_name("daemon.py")), *command],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=output,
            start_new_session=True,
        )
    if not launcher.stdout:
        raise RefusedError(f"cannot start a process: {read_last_log_line(log)}")
    return int(launcher.stdout)


def open_log(path: Path) -> BinaryIO:
    """Open a private log file for appending, after rotating it if it exceeds _LOG_BYTES."""
    if path.exists() and path.stat().st_size > _LOG_BYTES:
        path.replace(f"{path}.1")
    return open_private(path)


def read_log_tail(path: Path) -> list[str]:
    """Return the non-blank lines in the last _TAIL_BYTES of a log."""
    try:
        with open(path, "rb") as log:
            log.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            return [line for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    except FileNotFoundError:
        return []


def read_last_log_line(path: Path) -> str:
    """Return the last line of the log of a process that has exited."""
    return (read_log_tail(path) or ["it ended without a message"])[-1].removeprefix("farm: ")
