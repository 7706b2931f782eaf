"""Maintenance, restarts, node scripts, preemption and extended time limits, on real nodes."""

import os
from importlib import metadata

import pytest

import farm
from farm.store.packing import pack, unpack
from tests.support.cluster import is_alive
from tests.support.waiting import wait_until

WAIT_FOR_FILE = "until [ -e proceed ]; do sleep 0.02; done"


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_restart_keeps_tasks_and_options(cluster, client, tmp_path):
    log, before = cluster.execution_log, cluster.start_node("n1", 3, groups=["fast"], lifetime=3600)
    job = client.submit(shell=f"{log.make_append_command()}; {WAIT_FOR_FILE}")
    log.wait_for(1)
    cluster.run_cli("node", "restart", "n1")
    after = cluster.get_node("n1")
    assert after.worker_pid != before.worker_pid
    assert (after.slots, after.groups, after.version) == (3, ("fast",), metadata.version("farm"))
    assert abs((after.expires_at - before.expires_at).total_seconds()) < 5
    # The supervisor kills the orphans of a dead runner, and must spare the runner that it has inherited.
    client.submit(shell="kill -9 $PPID", no_rerun=True).wait(timeout=30)
    (tmp_path / "proceed").touch()
    job.wait(timeout=30)
    assert (job.status().state, len(log.read_lines())) == ("succeeded", 1)


def test_running_task_is_extended_and_preempted(one_node, client, tmp_path):
    log = one_node.execution_log
    job = client.submit(shell=f"{log.make_append_command()}; {WAIT_FOR_FILE}", time="3s", preemptible=True)
    log.wait_for(1)
    assert job.alter(time="1h").tasks == 1
    assert client.submit(["sleep", "60"], time="3.2s").wait(timeout=30) is not None
    assert job.status().state == "running"
    client.submit(["touch", "proceed"], cpus=2)
    job.wait(timeout=30)
    [task] = job.tasks()
    assert [(each.state, each.message) for each in task.attempts] == [
        ("requeued", "it was preempted"),
        ("succeeded", None),
    ]


def test_scripts_run_around_each_task_and_a_failure_drains(one_node, client, tmp_path):
    log = one_node.execution_log
    prolog = f'[ -e {tmp_path}/broken ] && echo "no scratch" && exit 3\necho "prolog $FARM_URL" >> {log.path}'
    client.set_config("node_scripts.prolog", write_script(tmp_path / "prolog", prolog))
    epilog = f"setsid sleep 600 &\necho epilog $FARM_JOB >> {log.path}"
    client.set_config("node_scripts.epilog", write_script(tmp_path / "epilog", epilog))
    job = client.submit(shell=log.make_append_command("task"), array="1-3", max_running=1)
    job.wait(timeout=30)
    assert log.read_lines() == ["prolog ", "task", f"epilog {job.id}"] * 3

    (tmp_path / "broken").touch()
    job = client.submit(["true"])
    assert (
        wait_until(lambda: one_node.get_node("n1").reason, "a drain")
        == "its prolog exited with code 3: no scratch"
    )
    (tmp_path / "broken").unlink()
    client.resume("n1")
    job.wait(timeout=30)
    assert [each.state for task in job.tasks() for each in task.attempts] == ["succeeded"]


def test_hanging_scripts_lose_no_result_and_no_heartbeat(one_node, client, tmp_path):
    script = write_script(tmp_path / "hang", f"echo $$ > {tmp_path}/pid; exec sleep 600")
    client.set_config("lease", "2s")
    client.set_config("node_scripts", f'{{ epilog = "{script}", timeout = "2.2s" }}')
    job = client.submit(["true"])
    job.wait(timeout=30)
    assert [each.state for task in job.tasks() for each in task.attempts] == ["succeeded"]
    assert one_node.get_node("n1").reason.startswith("its epilog ran longer than")
    assert not is_alive(int((tmp_path / "pid").read_text()))

    client.set_config("node_scripts", f'{{ health_check = "{script}", timeout = "0.2s" }}')
    client.resume("n1")
    assert wait_until(lambda: one_node.get_node("n1").reason, "a drain").startswith(
        "its health check ran longer"
    )


def test_maintenance_admits_only_tasks_that_end_before_it(client, simulate, cluster):
    nodes = [simulate(f"calc{number}", 4) for number in (1, 2, 3)]
    with pytest.raises(farm.NotFoundError, match="calc4"):
        client.drain("calc[1-4]")
    cluster.run_cli("node", "drain", "calc[1-2]", "--at", "+1h", "--until", "+2h")
    long, short = client.submit(["true"], time="2h"), client.submit(["true"], time="30m")
    for node in nodes:
        node.send_heartbeat()
    assert [runner.claim.job for runner in nodes[0].claim_all()] == [short.id]
    assert "each of calc1, calc2 has maintenance from" in "".join(long.why())
    client.resume("calc2")
    assert nodes[1].claim().claim.job == long.id
    with pytest.raises(farm.InputError, match="later than --at"):
        client.drain("calc3", at="+2h", until="+1h")


def test_maintenance_ends_only_its_own_drain(client, server, simulate):
    nodes = [simulate("n1"), simulate("n2")]
    client.drain("n2", "bad disk")
    client.drain("n[1-2]", "upgrade", until="+1h", wait=True)
    assert [node.reason for node in client.nodes()] == ["upgrade", "bad disk"]
    for node in nodes:
        record = unpack(server.redis.hget("farm:nodes", node.name))
        record["maintenance"]["end_at"] -= 3_600_000
        server.redis.hset("farm:nodes", node.name, pack(record))

    def read_reasons():
        for node in nodes:
            node.send_heartbeat()
        return [(node.reason, node.maintenance_at is None) for node in client.nodes()]

    wait_until(lambda: read_reasons() == [(None, True), ("bad disk", True)], "the end of the window")
    assert client.check() == []


def test_calls_survive_a_slow_prolog_and_preemption(one_node, client, tmp_path):
    log = one_node.execution_log
    client.set_config("lease", "2s")
    client.set_config("node_scripts.prolog", write_script(tmp_path / "prolog", "sleep 0.6"))
    with farm.Executor(client=client, preemptible=True) as executor:
        future = executor.submit(os.system, f"{log.make_append_command()}; {WAIT_FOR_FILE}")
        log.wait_for(1)
        client.submit(["touch", "proceed"], cpus=2)
        assert future.result(timeout=30) == 0
    assert len(log.read_lines()) == 2
    assert client.check() == []
