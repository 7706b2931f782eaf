"""Test placement, resource limits and the life cycle of nodes, on real nodes."""

import os
import signal
from collections import Counter

from tests.support import placement
from tests.support.cluster import is_alive
from tests.support.waiting import wait_until


def test_required_placement_holds_on_ten_nodes(cluster):
    placement.start_ten_nodes(cluster)
    for requirement, misrouted, node in [
        ({"group": ["only"]}, False, "calc7"),
        ({"node": ["calc3"]}, False, "calc3"),
        ({"group": ["only"]}, True, "calc7"),
    ]:
        placement.require_nodes(cluster.client, requirement, ["calc7"])
        selection = placement.submit_many(cluster, 300, misrouted=misrouted)
        assert placement.get_task_nodes(cluster, selection) == [node] * 1500

    selection = placement.submit_many(cluster, 150)
    moved = cluster.client.submit(["true"], array="1-500", template="calc", after=selection.job_ids[-1])
    placement.require_nodes(cluster.client, {"group": ["only"]}, ["calc2"])
    later = placement.submit_many(cluster, 150)
    assert set(placement.get_task_nodes(cluster, selection)) <= {"calc7", "calc2"}
    assert placement.get_task_nodes(cluster, later) == ["calc2"] * 750
    assert moved.wait(60).succeeded
    changed_by = next(later.jobs()).submitted_at
    claims = [task.attempts[0] for jobs in (selection, moved) for task in jobs.tasks()]
    assert {attempt.node for attempt in claims if attempt.claimed_at > changed_by} == {"calc2"}


def test_per_node_limits_and_pinned_jobs_match_every_node_listing(cluster):
    names = ["a", "b", "c"]
    for name in names:
        cluster.spawn_node(name, 3)
    for name in names:
        cluster.wait_for_node(name)
    log_command, client = cluster.execution_log.make_append_command, cluster.client
    line = f"{log_command('$FARM_NODE 1')}; sleep 0.03; {log_command('$FARM_NODE -1')}"
    tagged = {client.submit(shell=line, per_node={"io": 1}).id for _ in range(45)}
    pinned = {client.submit(["sleep", "0.03"], node=names[n % 3]).id: names[n % 3] for n in range(45)}
    all_jobs, snapshots = client.select(), []
    while not all_jobs.progress().ended:
        snapshots += client.nodes()
        assert client.check() == []

    ran_on = {task.job: task.node for task in all_jobs.tasks()}
    assert {job: ran_on[job] for job in pinned} == pinned
    for node in snapshots:
        assert node.used_slots == len(node.running) <= 3
        assert all(ran_on[running.job] == node.name for running in node.running)
        assert sum(running.job in tagged for running in node.running) <= 1
    concurrency = Counter()
    for name, change in cluster.execution_log.read_rows():
        concurrency[name] += int(change)
        assert concurrency[name] in (0, 1)
    assert set(concurrency) == set(names)


def test_task_sees_only_its_own_gpus(cluster, tmp_path):
    cluster.start_node(slots=4, gpus=None, env={"CUDA_VISIBLE_DEVICES": "3,5"})
    line = (
        cluster.execution_log.make_append_command("[${CUDA_VISIBLE_DEVICES-unset}]")
        + "; until [ -e go ]; do sleep 0.02; done"
    )
    cluster.client.submit(shell=line, array="1-3", gpus=1)
    cluster.client.submit(shell=line)
    assert sorted(cluster.execution_log.wait_for(3)) == [["[3]"], ["[5]"], ["[]"]]
    (tmp_path / "go").touch()
    assert cluster.client.select().wait(60).succeeded


def test_default_slot_count_follows_cpu_affinity(cluster):
    assert (
        cluster.start_node(slots=None, prefix=["taskset", "-c", str(min(os.sched_getaffinity(0)))]).slots == 1
    )


def test_stop_waits_for_tasks_and_remove_deletes_node(one_node, tmp_path):
    job = one_node.client.submit(
        shell=one_node.execution_log.make_append_command() + "; until [ -e go ]; do sleep 0.02; done",
        array="1-3",
    )
    one_node.execution_log.wait_for(2)
    assert "first `farm node stop n1`" in one_node.run_cli("node", "remove", "n1", check=2).stderr
    one_node.client.stop_node("n1", wait=False)
    (tmp_path / "go").touch()
    assert one_node.nodes["n1"].wait(30) == 0
    assert job.status().counts == {"queued": 1, "succeeded": 2}
    one_node.run_cli("node", "remove", "n1")
    assert one_node.client.nodes() == []


def test_terminated_node_requeues_its_tasks(one_node):
    job = one_node.client.submit(shell=one_node.execution_log.make_append_command("$$") + "; exec sleep 100")
    once = one_node.client.submit(
        shell=one_node.execution_log.make_append_command("$$") + "; exec sleep 100", no_rerun=True
    )
    pids = one_node.execution_log.wait_for(2)
    one_node.nodes["n1"].send_signal(signal.SIGTERM)
    assert one_node.nodes["n1"].wait(30) == 0
    assert not any(is_alive(pid) for (pid,) in pids)
    assert [(task.state, task.attempts[0].state) for task in job.tasks()] == [("queued", "requeued")]
    assert [(task.state, task.reason) for task in once.tasks()] == [("failed", "lost")]


def test_node_stops_after_lifetime_or_idle_timeout(cluster):
    job = cluster.client.submit(["sleep", "100"], node="expiring")
    quick = cluster.client.submit(["true"], node="idle")
    expiring, idle = cluster.spawn_node("expiring", lifetime=3), cluster.spawn_node("idle", idle_exit=1)
    assert (expiring.wait(30), idle.wait(30)) == (0, 0)
    assert (job.status().state, quick.status().state) == ("queued", "succeeded")
    assert {node.state for node in cluster.client.nodes()} == {"stopped"}


def test_failing_node_is_drained_and_every_task_succeeds(cluster):
    cluster.start_node("bad", 1)
    cluster.start_node("good", 1)
    job = cluster.client.submit(shell="sleep 0.02; [ $FARM_NODE = good ]", array="1-40", retries=1)
    assert job.wait(60).succeeded
    wait_until(lambda: cluster.get_node("bad").state == "drained")
    assert "keep succeeding on other nodes" in cluster.run_cli("nodes").stdout
