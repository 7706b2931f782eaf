"""Start real nodes, inspect their processes and run the installed command."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import wait_until
from workers import processes

FARM = str(Path(sys.executable).with_name("farm"))


def read_process_stat(pid):
    """Return the fields of /proc/PID/stat, starting with the process state."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def is_alive(pid):
    """Return True if the process exists and is not a zombie."""
    try:
        return read_process_stat(pid)[0] not in "ZX"
    except FileNotFoundError, ProcessLookupError:
        return False


def find_processes_with(entry):
    """Return the PIDs of other live processes whose environment contains `entry`, a NAME=VALUE pair."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            if entry.encode() in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
        except OSError:
            continue
    return [pid for pid in found if pid != os.getpid() and is_alive(pid)]


class ExecutionLog:
    """A file that tasks append to, as a record of executions that is independent of the store."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def make_append_command(self, words="$FARM_JOB $FARM_STEP $FARM_INDEX $FARM_NODE"):
        """Return a shell command that appends `words` to the log as one line."""
        return f'echo "{words}" >> {self.path}'

    def read_lines(self):
        return self.path.read_text().splitlines()

    def read_rows(self):
        return [line.split() for line in self.read_lines()]

    def wait_for(self, count):
        wait_until(lambda: len(self.read_lines()) >= count, f"{count} lines in the execution log")
        return self.read_rows()


class Cluster:
    """A store, real nodes, and the installed command. FARM_URL and FARM_HOME point at it."""

    def __init__(self, server, client, directory):
        self.server, self.client, self.url = server, client, server.url
        self.directory = directory
        self.execution_log = ExecutionLog(directory / "execution_log")
        self.nodes = {}
        self._started = []

    def spawn_node(self, name="n1", slots=2, *, env=None, prefix=(), **options):
        """Start a node without waiting for it. `options` are fields of NodeOptions."""
        options = {"home": str(self.directory / "nodes"), "name": name, "slots": slots, "gpus": []} | options
        with open(self.directory / f"{name}.log", "ab") as log:
            process = subprocess.Popen(
                [*prefix, sys.executable, "-P", "-m", "workers", json.dumps(options)],
                env=os.environ | (env or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.nodes[name] = process
        self._started.append(process)
        return process

    def wait_for_node(self, name):
        """Wait until the node's Celery worker accepts tasks, and return the node's status."""

        def get_ready_status():
            assert self.nodes[name].poll() is None, self.read_node_log(name)
            status = self.get_node(name)
            is_current_process = status and status.pid == self.nodes[name].pid
            return is_current_process and status.state in ("up", "drained") and status

        return wait_until(get_ready_status, f"node {name} to be up")

    def start_node(self, name="n1", slots=2, **options):
        self.spawn_node(name, slots, **options)
        return self.wait_for_node(name)

    def get_node(self, name):
        return next((node for node in self.client.nodes() if node.name == name), None)

    def read_node_log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def find_node_processes(self, name, role):
        """Return the PIDs of a node's processes with `role`: `celery`, `agent` or `runner`."""
        children = []
        for pid in processes.list_children(self.nodes[name].pid):
            try:
                children.append((pid, Path(f"/proc/{pid}/comm").read_text().strip()))
            except OSError:
                continue
        return [pid for pid, comm in children if comm == f"farm-{role}" and is_alive(pid)]

    def run_cli(self, *words, check=True, **options):
        """Run the installed command. `check` may be the exit code to expect, or False for any."""
        options = {"capture_output": True, "text": True, "timeout": 60} | options
        result = subprocess.run([FARM, *map(str, words)], check=False, **options)
        if check is not False:
            assert result.returncode == (0 if check is True else check), (result.stdout, result.stderr)
        return result

    def kill_nodes(self):
        """Kill every node with all its descendants, as a power failure would."""
        for process in self._started:
            if process.poll() is None:
                processes.send_signals(processes.list_process_trees([process.pid]), signal.SIGKILL)
            process.wait()
