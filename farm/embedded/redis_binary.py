"""Find a Redis or Valkey server executable, or download one."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from farm.embedded.background import build_daemon_environment, build_module_command
from farm.embedded.settings import get_user_directory
from farm.errors import RefusedError

OLDEST_MAJOR = 7
# A new major version can change the file format and the Lua API, so it is adopted only after testing.
FETCHED_MAJOR = 8
_FETCH_SECONDS = 600


def find_server() -> str:
    """Return the path of a supported server: one on PATH, or else one downloaded to the user's cache."""
    for name in ("redis-server", "valkey-server"):
        for directory in os.get_exec_path():
            if (path := shutil.which(name, path=directory)) and is_supported_server(path):
                return os.path.abspath(path)
    try:
        return _ensure_cached_server()
    except OSError as error:
        raise _make_no_server_error(str(error)) from None


def is_supported_server(path: str) -> bool:
    """Return True if `path` is a server that runs on this machine and is at least version OLDEST_MAJOR."""
    version = read_version(path)
    return version is not None and int(version.partition(".")[0]) >= OLDEST_MAJOR


def read_version(path: str) -> str | None:
    """Return the version of the server at `path`, such as "7.0.15", or None if it does not run."""
    try:
        output = subprocess.run([path, "--version"], stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError, ValueError:
        return None
    match = re.search(rb"\bv=(\d+\.[\d.]+)", output)
    return match[1].decode() if match else None


def _ensure_cached_server() -> str:
    # Hosts of several architectures may share one home directory.
    prefix = get_user_directory("XDG_CACHE_HOME", ".cache") / f"redis-{os.uname().machine}"
    server, complete = str(prefix / "bin/redis-server"), prefix / "complete"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (complete.exists() and is_supported_server(server)):
            shutil.rmtree(prefix, ignore_errors=True)
            _download_server(prefix)
            if not is_supported_server(server):
                raise _make_no_server_error(f"{server} does not run here")
            complete.touch()
    return server


def _download_server(prefix: Path) -> None:
    print(
        f"No Redis {OLDEST_MAJOR}.0+ on PATH; fetching Redis {FETCHED_MAJOR} into {prefix}", file=sys.stderr
    )
    # Use a subprocess, because the caller may already be running an event loop, as a notebook does.
    try:
        result = subprocess.run(
            build_module_command("farm.embedded.fetch", str(prefix)),
            env=build_daemon_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_FETCH_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise _make_no_server_error("the download timed out") from None
    if result.returncode:
        raise _make_no_server_error(result.stderr.strip().rpartition("\n")[2])


def _make_no_server_error(cause: str) -> RefusedError:
    return RefusedError(
        f"no Redis {OLDEST_MAJOR}.0 or later is on PATH, and fetching one failed: {cause}\n"
        "Install one (`apt install redis-server`, `dnf install valkey` or "
        "`conda install -c conda-forge redis-server`), or set FARM_URL to a running one."
    )
