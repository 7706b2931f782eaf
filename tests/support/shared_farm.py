"""An embedded shared farm with its own socket, directories and service account."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from farm.embedded.processes import Process

FARM = str(Path(sys.executable).with_name("farm"))


class SharedFarm:
    """Runs `farm` as root or as one of `accounts`. Call `run("up", "--shared")` to start it."""

    def __init__(self, accounts):
        self.directory = Path(tempfile.mkdtemp(dir=accounts.directory))
        self.directory.chmod(0o755)
        self.socket, self.service_user = str(self.directory / "run/farm.sock"), accounts.create_service_user()
        self.host_home = self.directory / "home" / os.uname().nodename
        self.environment = {
            "PATH": f"{Path(FARM).parent}:{os.environ['PATH']}",
            "HOME": str(self.directory),
            "FARM_HOME": str(self.directory / "home"),
            "FARM_SOCKET": self.socket,
            "FARM_SERVICE_HOME": str(self.directory / "service"),
            "FARM_SERVICE_USER": self.service_user,
        }

    def run(self, *arguments, user=None, check=True, program=FARM, **variables):
        """Run a command as root or as `user`, and return the completed process."""
        command = [*(user.command_prefix if user else ()), program, *map(str, arguments)]
        result = subprocess.run(
            command, env=self.environment | variables, cwd="/", capture_output=True, text=True, timeout=100
        )
        assert not (check and result.returncode), (arguments, result.stdout, result.stderr)
        return result

    def run_python(self, code, user=None):
        """Run `code` after `import farm`, and return its output."""
        return self.run("-c", f"import farm\n{code}", user=user, program=sys.executable).stdout

    def get_process(self, role):
        return Process.from_pid_file(self.host_home, role)

    def close(self):
        self.run("down", "--now")
