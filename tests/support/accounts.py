"""Real Unix accounts, which are removed again."""

import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.tools import require_tool


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: Path

    @property
    def command_prefix(self):
        """The arguments that run a command as this user, with the user's groups, in the home directory."""
        switch_user = ["setpriv", f"--reuid={self.uid}", f"--regid={self.gid}", "--init-groups"]
        login = [f"HOME={self.home}", f"USER={self.name}", f"LOGNAME={self.name}"]
        return [*switch_user, "env", "-u", "FARM_URL", "-u", "FARM_HOME", "-C", str(self.home), *login]

    def run(self, *command, check=True, **options):
        """Run a command as this user, and return the completed process."""
        arguments = [*self.command_prefix, *map(str, command)]
        result = subprocess.run(arguments, capture_output=True, text=True, timeout=100, **options)
        assert not (check and result.returncode), (command, result.stdout, result.stderr)
        return result


class Accounts:
    """The users `alice`, `bob` and `admin`, whose account names are unique to this process.

    `alice` is also in the group `lab_group`, and `admin` in `admin_group`. Home directories have mode 700,
    and are in `directory`, which every user can enter.
    """

    def __init__(self):
        if os.geteuid():
            pytest.skip("creating accounts requires root")
        require_tool(shutil.which("useradd"), "passwd")
        self.directory = Path(tempfile.mkdtemp(prefix="farm-accounts-"))
        self.directory.chmod(0o755)
        self._suffix, self._cleanup_commands = os.urandom(3).hex(), []

    def create_defaults(self):
        self.lab_group, self.admin_group = self.create_group("lab"), self.create_group("ops")
        self.alice = self.create_user("alice", "--groups", self.lab_group)
        self.bob = self.create_user("bob")
        self.admin = self.create_user("admin", "--groups", self.admin_group)

    def create_group(self, label):
        name = f"ft-{label}-{self._suffix}"
        subprocess.run(["groupadd", name], check=True)
        self._cleanup_commands.append(["groupdel", name])
        return name

    def create_user(self, label, *useradd_options):
        name, home = f"ft-{label}-{self._suffix}", self.directory / label
        options = ["--user-group", "--no-create-home", "--no-log-init", "--home-dir", home, *useradd_options]
        subprocess.run(["useradd", "--shell", "/bin/bash", *options, name], check=True)
        self._cleanup_commands.append(["userdel", "--force", name])
        entry = pwd.getpwnam(name)
        home.mkdir(0o700)
        os.chown(home, entry.pw_uid, entry.pw_gid)
        return Account(name, entry.pw_uid, entry.pw_gid, home)

    def create_service_user(self):
        """Return the name of a new account for FARM_SERVICE_USER."""
        return self.create_user(f"svc{len(self._cleanup_commands)}", "--system", "--shell", "/bin/false").name

    def close(self):
        for command in reversed(self._cleanup_commands):
            subprocess.run(command, check=True)
        shutil.rmtree(self.directory)
