"""The farm under test: the embedded store, and nodes that each have a network namespace and a tmpfs."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import redis

import farm
from farm.embedded import lifecycle, settings
from farm.embedded.processes import Process
from farm.store.connection import StoreConnection
from farm.store.sharing import share_farm
from tests.support.waiting import wait_until
from workers import processes

STORE_ADDRESS, PORT = "10.77.0.1", 6390
CLIENT_ADDRESS = "127.0.0.1"
LEASE_SECONDS = 3
SLOTS = 8

# All packets between the store and an address in `partitioned` are dropped. An address in
# `replies_dropped` can send requests, but its connection is reset when the store replies.
FIREWALL_RULES = f"""
table ip chaos {{
    set partitioned {{ type ipv4_addr; }}
    set replies_dropped {{ type ipv4_addr; }}
    chain inbound {{
        type filter hook input priority 0;
        ip saddr @partitioned drop
    }}
    chain outbound {{
        type filter hook output priority 0;
        ip daddr @partitioned drop
        ip daddr @replies_dropped tcp sport {PORT} tcp flags & psh == psh reject with tcp reset
    }}
}}
"""


def run_command(line, **options):
    subprocess.run(line.split(), check=True, text=True, **options)


def mount_tmpfs(path, size):
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "chaos", path], check=True)
    return path


def list_task_processes(runner):
    """Return the descendants of the process `runner`, except its launchers."""
    descendants = processes.list_process_trees([runner])[1:]
    return [pid for pid in descendants if processes.read_proc_file(pid, "comm") != b"farm-launcher\n"]


class Node:
    def __init__(self, testbed, number):
        self.testbed, self.name, self.address = testbed, f"n{number}", f"10.77.0.{10 + number}"
        self.disk = mount_tmpfs(testbed.directory / self.name, "32m")
        self.log = testbed.directory / f"{self.name}.log"
        self.supervision_lock = threading.Lock()
        """Prevents a runner and the supervisor from failing together, which farm does not tolerate."""
        namespace_process = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
        )
        namespace_process.stdout.readline()
        self._namespace_process, self._command_prefix = (
            namespace_process,
            f"nsenter --target {namespace_process.pid} --net",
        )
        peer = f"peer name eth0 netns {namespace_process.pid}"
        run_command(f"ip link add name {self.name} up master br0 type veth {peer}")
        run_command(f"{self._command_prefix} ip address add {self.address}/24 dev eth0")
        run_command(f"{self._command_prefix} ip link set eth0 up")
        self.spawn()

    def spawn(self):
        options = {"home": str(self.disk), "name": self.name, "slots": SLOTS, "gpus": []}
        with open(self.log, "ab") as log:
            self.supervisor = subprocess.Popen(
                [*self._command_prefix.split(), sys.executable, "-P", "-m", "workers", json.dumps(options)],
                env=os.environ | {"FARM_URL": self.testbed.url},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def restart_until_running(self):
        """Restart the supervisor until its agent runs, as a service manager would."""
        while not self.find_processes("agent"):
            if self.supervisor.poll() is not None:
                self.spawn()
            time.sleep(0.1)

    def find_processes(self, role):
        found = []
        for pid in processes.list_children(self.supervisor.pid):
            with suppress(OSError):
                found += [pid] * (Path(f"/proc/{pid}/comm").read_text() == f"farm-{role}\n")
        return found

    def find_runners(self):
        """Return the names of the live runners by PID, including those of earlier supervisors."""
        found = {}
        directory = self.disk / "nodes" / self.name / "runners"
        for name in os.listdir(directory):
            with suppress(OSError, ValueError):
                pid = int((directory / name / "pid").read_text())
                if Path(f"/proc/{pid}/comm").read_text() == "farm-runner\n" and self._owns_process(pid):
                    found[pid] = name
        return found

    def list_pids(self):
        """Return the PIDs of all processes in the node's network namespace."""
        pids = map(int, filter(str.isdigit, os.listdir("/proc")))
        return [pid for pid in pids if pid != self._namespace_process.pid and self._owns_process(pid)]

    def _owns_process(self, pid):
        with suppress(OSError):
            return os.readlink(f"/proc/{pid}/ns/net") == os.readlink(
                f"/proc/{self._namespace_process.pid}/ns/net"
            )
        return False


class Testbed:
    def __init__(self, directory, node_count, command_owner=None, call_owner=None):
        """With the names of two accounts, the farm is shared and they submit the commands and the calls."""
        # Refuse to change the host's network and mounts: PID 1 must be the shell that `unshare` started.
        assert os.getppid() == 1 and os.getpid() < 10, "the testbed requires private namespaces"
        self.directory, self.execution_log = directory, directory / "execution_log"
        self.execution_log.touch()
        self.call_owner = call_owner
        if command_owner:
            directory.chmod(0o755)
            self.execution_log.chmod(0o666)
            (directory / "tmp").mkdir()
            (directory / "tmp").chmod(0o1777)
            os.environ["TMPDIR"] = str(directory / "tmp")
        os.chdir(directory)
        run_command("ip link set lo up")
        run_command("ip link add name br0 up type bridge")
        run_command(f"ip address add {STORE_ADDRESS}/24 dev br0")
        run_command("nft -f -", input=FIREWALL_RULES)
        self.disk = mount_tmpfs(directory / "store", "256m")
        (self.disk / "redis.conf").write_text("auto-aof-rewrite-min-size 16mb\n")
        os.environ |= {"FARM_HOME": str(self.disk), "XDG_CONFIG_HOME": str(directory)}
        # With a socket, a shared farm's server would create a service account on this host.
        os.environ["FARM_SOCKET"] = ""
        lifecycle.start_farm(node=False, listen=f"0.0.0.0:{PORT}")
        self.password = settings.get_embedded_password()
        query = lifecycle.get_public_url().partition("?")[2]
        self.url = f"rediss://:{self.password}@{STORE_ADDRESS}:{PORT}?{query}"
        if command_owner:
            with closing(StoreConnection(self.url)) as connection:
                share_farm(connection)
        self.client = farm.Client(
            f"rediss://:{self.password}@{CLIENT_ADDRESS}:{PORT}?{query}", owner=command_owner
        )
        self.redis = redis.Redis.from_url(settings.get_embedded_url())
        self.client.set_config("lease", LEASE_SECONDS)
        self.nodes = [Node(self, number + 1) for number in range(node_count)]
        wait_until(
            lambda: [node.state for node in self.client.nodes()] == ["up"] * node_count, "the nodes", 120
        )

    def get_process(self, role):
        return Process.from_pid_file(settings.get_host_home(), role)

    def append_to_log(self, line):
        """Append a line to the execution log, in order with the lines that tasks write."""
        with open(self.execution_log, "a") as execution_log:
            execution_log.write(f"{line}\n")

    def save_diagnostics(self):
        shutil.copy(settings.get_host_home() / "store.log", self.directory)
        self.client.backup(self.directory / "store.rdb")
