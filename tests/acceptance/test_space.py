"""Full disks, full memory, and input past the limits."""

import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest

import farm
from farm.model import limits
from tests.support.cluster import FARM
from tests.support.namespaces import SmallDisk, fill_disk
from tests.support.waiting import wait_until
from workers import processes
from workers.runner import memory

GATED = "until [ -e gate ]; do sleep 0.02; done"
CAP = 400 * 2**20


@pytest.fixture
def disk(tmp_path):
    disk = SmallDisk(tmp_path / "disk", "40m")
    yield disk
    disk.close()


@pytest.fixture
def embedded(disk, tmp_path, monkeypatch):
    """Runs the command on an embedded farm whose home is the small disk."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARM_HOME", str(disk.path))

    def run_command(*arguments):
        return subprocess.run(
            [*disk.command_prefix, FARM, *arguments], capture_output=True, text=True, timeout=90
        )

    assert run_command("up", "--slots", "2").returncode == 0
    yield run_command
    assert run_command("down", "--now").returncode == 0


def test_store_on_full_disk_refuses_jobs_but_accepts_results_and_cancels(disk, embedded):
    finishing, cancelled_job = (
        embedded("submit", "--shell", f"touch {name}; {line}").stdout.strip()
        for name, line in (("one", GATED), ("two", "sleep 600"))
    )
    wait_until(lambda: Path("one").exists() and Path("two").exists())
    filler = fill_disk(disk.external_path)
    refusal = wait_until(
        lambda: (done := embedded("submit", "--hold", "--", "true")).returncode == 2 and done
    )
    assert "takes no new jobs" in refusal.stderr and "nearly full" in refusal.stderr
    Path("gate").touch()
    assert embedded("wait", finishing).returncode == 0
    assert embedded("cancel", cancelled_job).returncode == 0
    filler.unlink()
    wait_until(lambda: embedded("submit", "--hold", "--", "true").returncode == 0, "jobs to be taken again")


@pytest.mark.parametrize("line", ["echo lost", "true"])
def test_a_node_that_cannot_write_drains_itself(cluster, disk, line):
    cluster.start_node("n1", 1, prefix=disk.command_prefix, home=str(disk.path))
    assert cluster.client.submit(["true"]).wait(timeout=60).succeeded
    filler = fill_disk(disk.external_path)
    if line == "true":
        # The next runner will find no disk space for its spool.
        processes.send_signals(cluster.find_node_processes("n1", "runner"), signal.SIGKILL)
        wait_until(lambda: not list(disk.external_path.glob("nodes/n1/runners/*")))
        more = fill_disk(disk.external_path)
    job = cluster.client.submit(shell=line, array="1-2")
    wait_until(lambda: cluster.get_node("n1").state == "drained")
    assert "No space left" in cluster.get_node("n1").reason
    first, second = job.tasks()
    if line == "true":
        more.unlink()
        assert first.state == "queued"
    else:
        assert (first.state, first.reason) == ("failed", "lost") and "output" in first.message
    assert second.state == "queued"
    filler.unlink()
    cluster.client.resume("n1")
    assert cluster.client.select(f"{job}.2").wait(timeout=60).succeeded


def test_new_jobs_are_refused_before_memory_is_full(client, server, tmp_path):
    kept = client.submit(["true"], key="k", hold=True)
    used = server.redis.info("memory")["used_memory"]
    server.redis.config_set("maxmemory", used + 3 * 2**20)
    Path("table.csv").write_text("word\n" + "".join(f"{os.urandom(2000).hex()}\n" for _ in range(2000)))
    with pytest.raises(farm.RefusedError, match=r"memory is nearly full.*farm purge"):
        client.submit(["echo", "{word}"], each="table.csv")
    assert not [key for key in server.redis.keys("farm:blob:*") if server.redis.ttl(key) > 0]

    server.redis.config_set("maxmemory", 0)
    server.redis.setrange("ballast", 40 * 2**20, "x")
    server.redis.config_set("maxmemory", round(server.redis.info("memory")["used_memory"] / 0.93))
    with pytest.raises(farm.RefusedError, match="memory is nearly full"):
        client.submit(["true"])
    assert client.submit(["true"], key="k", hold=True).id == kept.id


def test_at_maxmemory_nodes_join_and_jobs_finish_and_can_be_purged(cluster):
    client = cluster.client
    work, cancelled_job = client.submit(["echo", "{index}"], array="1-20"), client.submit(["sleep", "600"])
    cluster.server.redis.config_set("maxmemory", 1)
    assert "memory is full" in cluster.run_cli("submit", "--", "true", check=2).stderr
    cluster.start_node("n1", 2)
    assert work.wait(timeout=60).succeeded and len(list(work.output())) == 20
    wait_until(lambda: cancelled_job.status().state == "running")
    assert cancelled_job.cancel().tasks == 1
    assert client.purge("*").jobs == [work.id, cancelled_job.id]

    def count_refusals():
        return cluster.server.redis.info("errorstats")["errorstat_OOM"]["count"]

    # kombu's timer tries a write, whose refusal must leave no traceback in the node's log.
    before = count_refusals()
    wait_until(lambda: count_refusals() > before)
    cluster.server.redis.config_set("maxmemory", 0)
    wait_until(cluster.server.redis.pubsub_numpat, "the worker to listen for broadcasts")


def limit_memory():
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))


def write_sparse_file(name, head):
    with open(name, "wb") as file:
        file.write(head)
        file.truncate(8 * 2**30)
    return name


def write_steps_file(count):
    Path("many.toml").write_text("".join(f'[steps.s{n}]\ncommand = ["true"]\n' for n in range(count)))
    return "many.toml"


TOO_MUCH = {
    "grid": lambda: [word for name in "abcd" for word in ("--grid", f"{name}=1..1000")] + ["--", "true"],
    "range": lambda: ["--grid", "x=0..1:1e-12", "--", "true"],
    "array": lambda: ["--array", f"1-{limits.TASKS_PER_JOB + 1}", "--", "true"],
    "steps": lambda: [write_steps_file(limits.STEPS_PER_JOB + 1)],
    "table": lambda: ["--each", write_sparse_file("rows.csv", b"a,b\n1,2\n"), "--", "true"],
    "list": lambda: ["--grid", f"x=@{write_sparse_file('list', b'a')}", "--", "true"],
    "script": lambda: [write_sparse_file("job.sh", b"#!/bin/sh\n")],
    "job file": lambda: [write_sparse_file("job.toml", b"#")],
}


@pytest.mark.parametrize("what", [*TOO_MUCH, "environment"])
def test_input_past_a_limit_is_refused_under_memory_limit(cluster, what):
    swollen = {f"BIG{n}": "x" * 100_000 for n in range(12)} if what == "environment" else {}
    arguments = TOO_MUCH.get(what, lambda: ["--", "true"])()
    error = cluster.run_cli(
        "submit", *arguments, check=2, preexec_fn=limit_memory, env=os.environ | swollen
    ).stderr
    assert "internal" not in error and len(error.splitlines()) <= 2
    assert cluster.client.select().job_ids == []


def test_largest_job_is_accepted_under_memory_limit(cluster):
    cluster.run_cli(
        "submit", "--grid", "a=1..10000", "--grid", "b=1..10000", "--", "true", preexec_fn=limit_memory
    )
    assert cluster.client.job("last").status().counts == {"queued": limits.TASKS_PER_JOB}


def test_a_task_that_prints_gigabytes_does_not_grow_its_runner(one_node):
    line = 'head -c 2G /dev/zero; head -c 100M /dev/zero >&2; truncate -s 8G "$FARM_RESULT"'
    job = one_node.client.submit(shell=line, stdout=os.devnull)
    assert job.wait(timeout=100).succeeded
    assert (
        max(memory.read_sizes(pid)[b"VmHWM"] for pid in one_node.find_node_processes("n1", "runner"))
        < 70 * 1024
    )
    one_node.client.purge(job)
