"""Tasks that submit jobs and wait for them, on a real node with one slot."""

import os
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest

from farm.store import nodes
from farm.store.connection import StoreConnection
from farm.store.packing import unpack
from tests.support.waiting import wait_until

SCRIPTS = {
    "run": "farm run -- true",
    "submit_wait": "farm submit --wait -- true",
    "dependency": "farm wait $(farm submit --after $(farm submit -- true) -- true)",
    "logs": "farm logs -f $(farm submit -- true)",
    "sbatch": "sbatch --wait --wrap true",
    "qsub": "qsub -sync y -cwd -b y true",
    "squeue": "job=$(sbatch --parsable --wrap true); while squeue -h -j $job | grep -q .; do sleep 1; done",
    "python": "python -c 'import farm; farm.Client().submit([\"true\"]).wait(timeout=600)'",
    "executor": "python -c 'import farm, concurrent.futures as f; f.wait([farm.Executor().submit(abs, 1)])'",
    "six_levels": "farm run -- " * 6 + "true",
}


@pytest.fixture
def one_slot(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    directories = tmp_path / "bin", Path(sys.executable).parent, os.environ["PATH"]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, directories)))
    cluster.start_node("n1", 1)
    return cluster


def submit_script(cluster, script):
    Path("script.sh").write_text(f"set -e\n{script}\n")
    return cluster.client.submit(["bash", "script.sh"])


def assert_succeeds(job):
    assert job.wait(timeout=90).succeeded, list(job.output(streams=["stderr"]))


@pytest.mark.parametrize("name", SCRIPTS)
def test_waiting_task_lends_its_slot(one_slot, name):
    if name in ("sbatch", "qsub", "squeue"):
        one_slot.run_cli("shims", "bin")
    assert_succeeds(submit_script(one_slot, SCRIPTS[name]))
    assert one_slot.client.job(2).status().state == "succeeded"


def test_call_waits_for_a_nested_executor(one_slot):
    script = """
import farm
def sum_magnitudes(count):
    with farm.Executor() as inner:
        return sum(inner.map(abs, range(-count, 0)))
with farm.Executor() as outer:
    assert list(outer.map(sum_magnitudes, [2, 3])) == [3, 6]
"""
    assert_succeeds(one_slot.client.submit([sys.executable, "-c", script]))


def test_stopping_node_runs_the_children_of_its_tasks(one_slot):
    job = submit_script(one_slot, "until [ -e go ]; do sleep 0.1; done; farm run -- true")
    wait_until(lambda: job.status().state == "running", "the parent to start")
    with closing(StoreConnection(one_slot.url)) as connection:
        nodes.set_node_state(connection, "n1", "stop")
    Path("go").touch()
    assert_succeeds(job)


def test_task_that_computes_while_waiting_keeps_its_slot(one_slot, server):
    job = submit_script(one_slot, "farm run -- true & (echo $BASHPID > pid; while :; do :; done) & wait %1")
    report_times = set()

    def count_wait_reports():
        claims = map(unpack, server.redis.hvals("farm:claims:n1"))
        report_times.update(claim["wait_expires_at"] for claim in claims if "wait_expires_at" in claim)
        return len(report_times)

    wait_until(lambda: count_wait_reports() >= 3, "three reports of the wait")
    assert one_slot.client.job(2).status().state == "queued"
    os.kill(int(Path("pid").read_text()), signal.SIGKILL)
    assert_succeeds(job)


def test_slot_is_reclaimed_when_waiting_process_is_killed(one_slot, server):
    submit_script(one_slot, "farm submit --hold --wait -- true & echo $! > pid; sleep 600")
    wait_until(lambda: server.redis.scard("farm:lenders"), "the slot to be lent")
    os.kill(int(Path("pid").read_text()), signal.SIGKILL)
    wait_until(lambda: not server.redis.scard("farm:lenders"), "the slot to be reclaimed")
    one_slot.client.job(2).release()
    assert one_slot.client.job(2).progress().counts == {"queued": 1}
