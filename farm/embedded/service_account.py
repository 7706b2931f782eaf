"""The unprivileged account under which a shared farm's Redis and servers run, and its directory."""

import os
import pwd
import shutil
import subprocess
from pathlib import Path
from typing import Any

from farm.errors import RefusedError

_DEFAULT_NAME = "farm"
_NO_LOGIN_SHELLS = ("nologin", "false")


def get_service_home() -> Path:
    """Return the FARM_HOME of the service account, which cannot enter root's."""
    return Path(os.environ.get("FARM_SERVICE_HOME") or "/var/lib/farm").resolve()


def ensure_service_account() -> pwd.struct_passwd:
    """Return the account that FARM_SERVICE_USER names. Create it as a system account if it is missing."""
    name = os.environ.get("FARM_SERVICE_USER") or _DEFAULT_NAME
    try:
        account = pwd.getpwnam(name)
    except KeyError:
        account = _create_account(name)
    # Whoever can log in to the account can read the store's password.
    if account.pw_uid == 0 or Path(account.pw_shell).name not in _NO_LOGIN_SHELLS:
        raise RefusedError(
            f"the account {name} has a login shell, so it cannot be the farm's service account:"
            " set FARM_SERVICE_USER to another name"
        )
    return account


def _create_account(name: str) -> pwd.struct_passwd:
    useradd = shutil.which("useradd") or "/usr/sbin/useradd"
    options = ["--system", "--user-group", "--no-create-home", "--home-dir", str(get_service_home())]
    try:
        result = subprocess.run(
            [useradd, *options, "--shell", "/bin/false", name], capture_output=True, text=True
        )
        return pwd.getpwnam(name)
    except OSError as error:
        cause = f"{useradd}: {error.strerror}"
    except KeyError:
        cause = result.stderr.strip()
    raise RefusedError(f"cannot create the service account {name} ({cause}): create it with no login shell")


def get_subprocess_options(account: pwd.struct_passwd) -> dict[str, Any]:
    """Return the arguments of `subprocess.Popen` that run a program as `account`, without root's groups."""
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


def transfer_ownership(directory: Path, account: pwd.struct_passwd) -> None:
    """Give `directory` and everything in it to `account`, without following symbolic links."""
    for _, subdirectories, files, descriptor in os.fwalk(directory):
        for name in (".", *subdirectories, *files):
            os.chown(name, account.pw_uid, account.pw_gid, dir_fd=descriptor, follow_symlinks=False)


def ensure_service_directory(account: pwd.struct_passwd) -> Path:
    """Return this host's private directory in the service account's home. Create it if it is missing."""
    home = get_service_home()
    directory = home / os.uname().nodename
    if not home.exists():
        home.mkdir(parents=True, exist_ok=True)
        home.chmod(0o755)
    directory.mkdir(mode=0o700, exist_ok=True)
    os.chown(directory, account.pw_uid, account.pw_gid, follow_symlinks=False)
    return directory


def drop_privileges(account: pwd.struct_passwd) -> None:
    """Switch this process, which runs as root, to `account` and its home."""
    os.environ.update(FARM_HOME=str(get_service_home()), HOME=str(ensure_service_directory(account)))
    os.environ.update(USER=account.pw_name, LOGNAME=account.pw_name)
    os.initgroups(account.pw_name, account.pw_gid)
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)
