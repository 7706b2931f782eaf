"""Simulate several machines with Linux namespaces."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import require_tool
from workers import processes

# A bind mount gives each host a private directory at the same path. The script is PID 1 and reaps orphans.
INIT_SCRIPT = """
    mount --bind "$1/hosts" /etc/hosts && mount --bind "$1/$2" "$1" &&
    echo "$2" > /proc/sys/kernel/hostname && ip link set lo up && echo &&
    while :; do sleep 1000 & wait; done
"""
NAMESPACE_FLAGS = ["--net", "--uts", "--mount", "--pid"]


class Hosts:
    """Machines on one private network, each with its own name, processes and home directory."""

    def __init__(self, directory, names):
        require_tool(shutil.which("ip"), "iproute2")
        if subprocess.run(["unshare", *NAMESPACE_FLAGS, "--fork", "true"], capture_output=True).returncode:
            pytest.skip("creating namespaces requires root")
        self.directory, self.home = directory, directory / "home"
        self._init_processes, self._started, self.pids = [], [], {}
        addresses = {name: f"10.78.0.{number}" for number, name in enumerate(names, 1)}
        directory.mkdir()
        lines = [f"{address} {name}\n" for name, address in ({"localhost": "127.0.0.1"} | addresses).items()]
        (directory / "hosts").write_text("".join(lines))
        for name in names:
            self.get_home(name).mkdir(parents=True)
            init_command = [
                "unshare",
                *NAMESPACE_FLAGS,
                "--kill-child",
                "--mount-proc",
                "bash",
                "-c",
                INIT_SCRIPT,
                "-",
                directory,
                name,
            ]
            self._init_processes.append(
                init_process := subprocess.Popen(init_command, stdout=subprocess.PIPE)
            )
            assert init_process.stdout.readline()
            (self.pids[name],) = processes.list_children(init_process.pid)
        ip_command = ["nsenter", "--target", str(self.pids[names[0]]), "--net", "ip", "-batch", "-"]
        links = [
            f"link add name to-{n} up master br0 type veth peer eth0 netns {self.pids[n]}" for n in names
        ]
        subprocess.run(
            ip_command, input="\n".join(["link add name br0 up type bridge", *links]), text=True, check=True
        )
        for name, address in addresses.items():
            self.run(name, f"ip address add {address}/24 dev eth0 && ip link set eth0 up")

    def get_home(self, name):
        """Return the path of a host's home directory outside its mount namespace."""
        return self.directory / name / "home"

    def get_command_prefix(self, name, **variables):
        """Return the arguments that run a command on host `name` with a login environment."""
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        variables = {"HOME": self.home, "PATH": path} | variables
        login = ["env", "-i", "-C", str(self.home), *(f"{key}={value}" for key, value in variables.items())]
        return ["nsenter", "--target", str(self.pids[name]), *NAMESPACE_FLAGS, *login]

    def run(self, name, script, check=True, **variables):
        """Run a shell script on host `name`. Return its stdout, or None if it failed."""
        command = [*self.get_command_prefix(name, **variables), "bash", "-ec", script]
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=100
        )
        assert not (check and result.returncode), (script, result.stdout, result.stderr)
        return None if result.returncode else result.stdout

    def start(self, name, command, **variables):
        """Start a service on a host."""
        self._started.append(subprocess.Popen([*self.get_command_prefix(name, **variables), *command]))
        return self._started[-1]

    def close(self):
        """Kill each host's PID 1, which makes the kernel kill the host's other processes."""
        processes.send_signals(self.pids.values(), signal.SIGKILL)
        for process in [*self._started, *self._init_processes]:
            process.communicate()
