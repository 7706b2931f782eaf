"""Test the dispatch messages that Celery delivers to start a runner."""

import json
import os
import signal

import pytest

import farm
from farm.endpoint.address import CELERY_PREFIX, StoreAddress
from farm.endpoint.broker import create_celery_app
from tests.support.placement import misroute_job, send_dispatch_message
from tests.support.waiting import wait_until


def read_dispatch_messages(cluster):
    keys = cluster.server.redis.keys(f"{CELERY_PREFIX}node.*") + cluster.server.redis.keys(
        f"{CELERY_PREFIX}group.*"
    )
    return {key.decode().removeprefix(CELERY_PREFIX): cluster.server.redis.lrange(key, 0, -1) for key in keys}


def start_three_nodes(cluster):
    for name, group in ("a1", "red"), ("a2", "red"), ("b1", "blue"):
        cluster.spawn_node(name, 1, groups=[group])
    for name in cluster.nodes:
        cluster.wait_for_node(name)


def test_dispatch_messages_travel_on_node_and_group_queues(cluster):
    start_three_nodes(cluster)
    log_command = cluster.execution_log.make_append_command("$FARM_JOB $FARM_NODE")
    routes = [
        ({"group": "red"}, "group.red", {"a1", "a2"}),
        ({"group": "blue"}, "group.blue", {"b1"}),
        ({"node": "a2"}, "node.a2", {"a2"}),
        ({}, "group.all", {"a1", "a2", "b1"}),
    ]
    for placement, queue, allowed in routes:
        with cluster.server.redis.monitor() as monitor:
            job = cluster.client.submit(shell=log_command, **placement)
            pushed = next(
                entry["command"] for entry in monitor.listen() if entry["command"].startswith("LPUSH")
            )
        assert pushed.split()[1] == CELERY_PREFIX + queue
        assert '"task":"farm.dispatch"' in pushed
        assert job.wait(60).succeeded
        ran_job, ran_on = cluster.execution_log.read_rows()[-1]
        assert (int(ran_job), ran_on in allowed) == (job.id, True)


def test_nothing_starts_on_a_node_whose_consumer_is_stopped(cluster, tmp_path):
    start_three_nodes(cluster)
    log_command = cluster.execution_log.make_append_command("$FARM_JOB $FARM_NODE")
    busy = cluster.client.submit(shell=f"{log_command}; until [ -e go ]; do sleep 0.02; done", node="a1")
    cluster.execution_log.wait_for(1)
    worker = cluster.get_node("a1").worker_pid
    os.kill(worker, signal.SIGSTOP)
    wait_until(lambda: cluster.get_node("a1").state == "starting", "the node's state to change")
    pinned = cluster.client.submit(shell=log_command, node="a1")
    (tmp_path / "go").touch()
    assert busy.wait(60).succeeded
    assert cluster.client.submit(shell=log_command, group="red", array="1-20").wait(60).succeeded
    last_heartbeat = cluster.get_node("a1").seen_at
    wait_until(lambda: cluster.get_node("a1").seen_at > last_heartbeat, "another heartbeat")

    assert {node for _, node in cluster.execution_log.read_rows()[1:]} == {"a2"}
    assert pinned.status().state == "queued"
    assert "no Celery worker consuming" in pinned.why()[0]
    os.kill(worker, signal.SIGCONT)
    assert pinned.wait(60).succeeded


def test_dispatch_message_is_celery_message_and_is_resent_if_lost(cluster, simulate):
    node = simulate("ghost", 2)
    job = cluster.client.submit(["true"], array="1-5")
    dispatch_messages = read_dispatch_messages(cluster)["group.all"]
    assert [
        json.loads(json.loads(dispatch_message)["body"])[0] for dispatch_message in dispatch_messages
    ] == [["group.all", f"{job.id}:1", 0]] * 2
    cluster.server.redis.delete(f"{CELERY_PREFIX}group.all")
    node.send_heartbeat()
    assert {
        queue: len(dispatch_messages) for queue, dispatch_messages in read_dispatch_messages(cluster).items()
    } == {"node.ghost": 2}


def test_dispatch_message_is_active_celery_task_while_runner_has_claims(one_node, tmp_path):
    job = one_node.client.submit(shell="until [ -e go ]; do sleep 0.02; done")
    with create_celery_app(StoreAddress.parse(one_node.url)) as app:

        def list_active_tasks():
            replies = app.control.inspect(["farm@n1"]).active()
            return replies and [(task["name"], task["args"][1]) for task in replies["farm@n1"]]

        wait_until(lambda: list_active_tasks() == [("farm.dispatch", f"{job.id}:1")])
        (tmp_path / "go").touch()
        wait_until(lambda: list_active_tasks() == [])


def test_node_survives_malformed_and_excess_dispatch_messages(one_node):
    node = one_node.get_node("n1")
    for arguments in [], ["a", "b", "c"], ["a", "b", 1e30], 7:
        send_dispatch_message(one_node, "node.n1", [arguments, {}, {}])
    for _ in range(200):
        misroute_job(one_node, 99, "node.n1")
    assert one_node.client.submit(["true"], node="n1").wait(60).succeeded
    wait_until(lambda: one_node.read_node_log("n1").count("raised unexpected") >= 3)
    assert one_node.get_node("n1").worker_pid == node.worker_pid
    assert len(one_node.find_node_processes("n1", "runner")) <= 2 * (node.slots + 4)
    # Clear the expected tracebacks, since the fixture fails on any traceback in a node's log.
    one_node.kill_nodes()
    (one_node.directory / "n1.log").write_text("")


def test_node_exits_if_celery_worker_cannot_start(cluster, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/celery.py").write_text("import os; os._exit(1)")
    assert cluster.spawn_node(env={"PYTHONPATH": str(tmp_path / "broken")}).wait(60) == 2
    assert "the Celery worker cannot start" in cluster.read_node_log("n1")


def test_node_logs_refused_connection_and_recovers(cluster):
    cluster.start_node("n1", 1)
    redis = cluster.server.redis
    max_clients = redis.config_get("maxclients")["maxclients"]
    redis.config_set("maxclients", 1)
    try:
        job = cluster.client.submit(["true"])
        wait_until(lambda: "cannot claim tasks" in cluster.read_node_log("n1"))
    finally:
        redis.config_set("maxclients", max_clients)
    assert "max number of clients" in cluster.read_node_log("n1")
    assert job.wait(30).succeeded


def test_maxclients_is_reported_whichever_side_writes_first(server):
    server.redis.config_set("maxclients", 1)
    for _ in range(50):
        with (
            pytest.raises(farm.UnreachableError, match="max number of clients"),
            farm.Client(server.url) as client,
        ):
            client.nodes()
