"""Locate this user's farm: its directories, socket, password and URL.

Every command imports this module, so its imports must stay cheap.
"""

import os
import re
import stat
from pathlib import Path
from typing import BinaryIO
lazy import tomllib
lazy from hashlib import sha256

from farm.errors import InputError, RefusedError
from farm.model.atomic_files import write_atomically
lazy from farm.model.config import check_file_keys

# A socket path is limited to 107 bytes. It also appears in URLs, which redis-py and kombu unquote
# differently, so it must need no quoting.
_PLAIN_SOCKET_PATH = re.compile(r"[A-Za-z0-9_./-]{1,100}")


def get_user_directory(variable: str, default: str) -> Path:
    """Return farm's directory in the XDG base directory that `variable` names, or in ~/`default`."""
    base = os.environ.get(variable, "")
    return (Path(base) if os.path.isabs(base) else Path.home() / default) / "farm"


def get_farm_home() -> Path:
    """Return the directory for the embedded farm and the state of nodes."""
    configured = os.environ.get("FARM_HOME")
    home = (
        Path(configured).expanduser() if configured else get_user_directory("XDG_STATE_HOME", ".local/state")
    )
    return home.resolve()


def get_host_home() -> Path:
    """Return this host's private subdirectory of the farm's home, which hosts may share over NFS."""
    return _ensure_private_directory(get_farm_home() / os.uname().nodename)


def get_blob_directory() -> Path:
    """Return the directory of the blob store, on the head."""
    return get_host_home() / "blobs"


def get_socket_path(directory: Path | str, name: str) -> str:
    """Return the path of the socket `name` of the private `directory`, under /tmp if it is unsuitable."""
    path = os.path.join(directory, name)
    if _PLAIN_SOCKET_PATH.fullmatch(path):
        return path

    # TMPDIR and XDG_RUNTIME_DIR are ignored: every login, cron job and task must compute the same path.
    short_directory = _ensure_private_directory(Path(f"/tmp/farm-{os.geteuid()}"))
    return f"{short_directory}/{sha256(os.fsencode(path)).hexdigest()[:32]}.sock"


def get_configured_url() -> str | None:
    """Return the URL in FARM_URL or in the user's farm.toml, or None if neither sets one."""
    if url := os.environ.get("FARM_URL", "").strip():
        return url
    path = get_user_directory("XDG_CONFIG_HOME", ".config") / "farm.toml"
    if not os.path.lexists(path):
        return None

    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if document.keys() - {"url"}:  # A misspelt `url` must not select the embedded farm.
            check_file_keys(document)
        value = document.get("url")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}. Correct it, or set FARM_URL.") from None
    if value is not None and not isinstance(value, str):
        raise InputError(f'{path}: url must be a string, as in url = "redis://:PASSWORD@HOST:PORT/0".')
    return value or None


def get_server_socket() -> str | None:
    """Return the path for the socket of a shared farm's server, or None if FARM_SOCKET is empty."""
    path = os.environ.get("FARM_SOCKET", "/run/farm/farm.sock")
    return os.path.abspath(path) if path else None


def find_server_socket() -> str | None:
    """Return the socket that a client without a URL must use: FARM_SOCKET, or the default if it exists."""
    path = get_server_socket()
    return path if path and ("FARM_SOCKET" in os.environ or os.path.lexists(path)) else None


def get_embedded_socket() -> str:
    """Return the path of the embedded store's Unix socket."""
    return get_socket_path(get_host_home(), "store.sock")


def get_embedded_password() -> str:
    """Return the embedded store's password, which is generated on first use.

    Redis has one password for all listeners. Setting it from the start lets a running farm add a TCP listener
    without disconnecting the nodes and clients on its socket.
    """
    return get_or_create_secret("password")


def get_or_create_secret(name: str) -> str:
    """Return the random secret in the host's private file `name`, which is generated on first use."""
    path = get_host_home() / name
    if not path.exists():
        temporary_file = path.with_name(f"{name}.{os.urandom(8).hex()}")
        write_private(temporary_file, os.urandom(24).hex())
        try:
            os.link(temporary_file, path)
        except FileExistsError:
            pass  # A concurrent process created the secret first.
        finally:
            temporary_file.unlink()
    secret = path.read_text(errors="replace").strip()
    if not secret or not secret.isprintable():
        raise RefusedError(f"{path} is empty or damaged. Delete it, and farm generates a new password.")
    return secret


def get_embedded_url() -> str:
    """Return the embedded farm's URL on this host, whether or not the farm is running."""
    return f"unix://:{get_embedded_password()}@{get_embedded_socket()}"


def open_private(path: Path) -> BinaryIO:
    """Open a file for appending. If it is new, only this user may read it."""
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))


def write_private(path: Path, text: str) -> None:
    """Atomically replace `path` with a file that only this user can read."""
    try:
        write_atomically(path, [os.fsencode(text)], replace=True)
    except OSError as error:
        raise RefusedError(
            f"cannot write {path}: {error.strerror}. Correct that, or set FARM_HOME to another directory."
        ) from None


def _ensure_private_directory(path: Path) -> Path:
    try:
        if not os.path.lexists(path):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.mkdir(mode=0o700, exist_ok=True)
        status = path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise RefusedError(f"{path} is not a directory that you own. Remove it, or change FARM_HOME.")
        if status.st_mode & 0o077:
            path.chmod(0o700)
    except OSError as error:
        raise RefusedError(
            f"cannot use {path}: {error.strerror}. Set FARM_HOME to a directory that you can write."
        ) from None
    return path
