"""Deleting FARM_HOME ends every process of the farm, running tasks included."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import FARM, find_processes_with, is_alive
from tests.support.waiting import wait_until
from workers import processes

# One process of the task ignores TERM in a session of its own.
SCRIPT = "trap '' TERM; setsid sleep 600 & echo $$ $! $PPID > pids.new; mv pids.new pids; wait"


def read_task_pids():
    wait_until(Path("pids").exists, "the task to start")
    return [int(pid) for pid in Path("pids").read_text().split()]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "home"
    processes.send_signals(find_processes_with(f"FARM_HOME={tmp_path / 'home'}"), signal.SIGKILL)


def test_embedded_farm_leaves_no_process(home):
    subprocess.run([FARM, "submit", "--", "sh", "-c", SCRIPT], check=True)
    pids = read_task_pids()
    pids += [int(path.read_text().split()[0]) for path in home.glob("*/*.pid")]
    shutil.rmtree(home)
    wait_until(
        lambda: not any(map(is_alive, pids)) and not find_processes_with(f"FARM_HOME={home}"),
        "all processes to end",
    )
    assert not home.exists()


@pytest.mark.parametrize("restarting", [False, True])
def test_node_of_another_store_leaves_no_process(cluster, restarting):
    cluster.run_cli("config", "set", "lease", "4s")
    node_pid = cluster.start_node().pid
    cluster.client.submit(["sh", "-c", SCRIPT])
    pids = [*read_task_pids(), *processes.list_process_trees([node_pid])]
    if restarting:
        os.kill(node_pid, signal.SIGUSR2)
        cluster.nodes["n1"].wait()
        cluster.server.process.kill()
        cluster.server.process.wait()
    shutil.rmtree(cluster.directory / "nodes")
    wait_until(lambda: not any(map(is_alive, pids)), "all processes to end")
