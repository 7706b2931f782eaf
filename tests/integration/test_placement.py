"""Tasks run only on allowed nodes, and no resource is allocated twice."""

import pytest

from farm import Config, InputError
from farm.store import nodes as store_nodes
from farm.store.claims import DispatchMessage
from tests.support.simulation import SimulatedRunner


def apply_config(client, **document):
    client.apply_config(Config.from_document(document))


def list_claiming_nodes(nodes):
    """Return the nodes that can claim a task now."""
    found = []
    for node in nodes:
        if runner := node.claim():
            found.append(node.name)
            runner.commit()
    return found


@pytest.fixture
def nodes(simulate):
    return [
        simulate("a", groups=["red"]),
        simulate("b", groups=["red", "big"]),
        simulate("c", groups=["blue"]),
    ]


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        ({}, "abc"),
        ({"node": "b"}, "b"),
        ({"node": ["a", "c"]}, "ac"),
        ({"group": "red"}, "ab"),
        ({"group": ["red", "big"]}, "b"),
        ({"group": "big|blue"}, "bc"),
        ({"group": "red", "exclude": "a"}, "b"),
        ({"group": "red", "node": "c"}, ""),
        ({"group": "empty"}, ""),
    ],
)
def test_only_allowed_nodes_claim(client, nodes, placement, expected):
    job = client.submit(["true"], **placement)
    assert list_claiming_nodes(nodes) == list(expected)
    assert bool(job.warnings) == (not expected)


def test_misrouted_dispatch_message_starts_nothing_and_is_forwarded(client, server, nodes):
    job = client.submit(["true"], group="blue")
    server.redis.delete("farm:celery:group.blue")
    assert nodes[0].claim(DispatchMessage("group.red", f"{job.id}:1", 0)) is None
    assert server.redis.llen("farm:celery:node.c") == 1


def test_group_membership_change_applies_to_queued_job(client, nodes):
    client.submit(["true"], group="fast")
    for members in (["a"], ["b", "c"], []):
        apply_config(client, groups={"fast": members})
        assert list_claiming_nodes(nodes) == members


def test_required_group_cannot_be_bypassed(client, nodes):
    apply_config(client, templates={"default": {"require": {"group": ["big"]}, "limit": {"cpus": 2}}})
    job = client.submit(["true"], group="red|blue")
    assert list_claiming_nodes(nodes) == ["b"]
    job.alter(group="blue")
    assert list_claiming_nodes(nodes) == []
    job.alter(group="red")
    nodes[1].claim().commit("exit")
    job.retry(node=["a", "b", "c"])
    assert list_claiming_nodes(nodes) == ["b"]
    with pytest.raises(InputError, match="limits --cpus to 2"):
        job.alter(cpus=3)


def test_client_with_stale_config_gets_new_requirement(client, nodes):
    client.submit(["true"]).cancel()
    with type(client)() as administrator:
        apply_config(administrator, templates={"default": {"require": {"node": ["c"]}}, "new": {}})
    client.submit(["true"])
    assert list_claiming_nodes(nodes) == ["c"]


def test_unschedulable_job_warns_and_waits_for_node(client, simulate):
    simulate("small", 2)
    job = client.submit(["true"], cpus=8)
    assert "needs 8 CPUs; small has only 2 CPUs; no known node could run it" in job.warnings[0]
    assert simulate("large", 8).claim().claim.cpus == 8


@pytest.mark.parametrize(
    ("requested", "fit"),
    [
        ({"cpus": 3}, 2),
        ({"mem": "3G"}, 3),
        ({"gpus": 2}, 1),
        ({"resource": {"disk": 2}}, 2),
        ({"exclusive": True}, 1),
    ],
)
def test_node_claims_as_many_tasks_as_fit(client, simulate, requested, fit):
    node = simulate(slots=8, mem=10 << 30, gpus=["0", "1", "2"], resources={"disk": 5})
    client.submit(["true"], array="1-20", **requested)
    assert len(node.claim_all()) == fit


def test_no_two_tasks_share_a_gpu(client, simulate):
    node = simulate(slots=8, gpus=["4", "5", "7"])
    client.submit(["true"], array="1-9", gpus=1)
    runners = node.claim_all()
    assert [runner.claim.gpus for runner in runners] == [["4"], ["5"], ["7"]]
    assert runners[1].commit("succeeded", claim_next=True).gpus == ["5"]


def test_exclusive_task_waits_for_an_empty_node(client, simulate):
    node = simulate(slots=4)
    client.submit(["true"])
    small = node.claim()
    client.submit(["true"], exclusive=True)
    assert node.claim() is None
    assert small.commit("succeeded", claim_next=True).cpus == 4


def test_licence_is_counted_farm_wide_and_release_dispatches_to_other_node(client, server, nodes):
    apply_config(client, resources={"matlab": 1})
    client.submit(["true"], resource={"matlab": 1}, node="a")
    holder = nodes[0].claim()
    waiting = client.submit(["true"], resource={"matlab": 1}, node="b")
    assert list_claiming_nodes(nodes) == []
    assert "too few of the farm's 1 matlab are free" in waiting.why()[0]
    holder.commit("succeeded", claim_next=True)
    assert server.redis.llen("farm:celery:node.b") == 1


def test_per_node_limits_a_step_and_a_tag_limits_every_job_that_uses_it(client, simulate):
    node = simulate(slots=16)
    own = [client.submit(["true"], array="1-5", per_node=2).id for _ in range(2)]
    strict = client.submit(["true"], per_node={"io": 1}).id
    client.submit(["true"], array="1-5", per_node={"io": 4})
    assert sorted(runner.claim.job for runner in node.claim_all()) == sorted([*own, *own, strict])


def test_spread_fills_the_least_busy_node_first(client, simulate):
    nodes = [simulate(name, 4) for name in "abc"]
    client.submit(["true"], array="1-2", node="a")
    nodes[0].claim_all()
    client.submit(["true"], array="1-7", spread=True)
    while any(node.claim() for node in nodes):
        pass
    assert [node.used_slots for node in client.nodes()] == [3, 3, 3]


def test_no_task_starts_that_would_outlast_its_node(client, simulate):
    node = simulate(lifetime=600)
    long, short = client.submit(["true"], time="1h"), client.submit(["true"], time="1m")
    assert [runner.claim.job for runner in node.claim_all()] == [short.id]
    assert "n1 stops before its --time would be over" in long.why()[0]


def test_drained_node_finishes_its_task_and_starts_no_more(client, simulate):
    node = simulate()
    job = client.submit(["true"], array="1-3")
    runner = node.claim()
    client.drain("n1", "new disks")
    assert runner.renew() == "continue"
    assert runner.commit("succeeded", claim_next=True) is None
    assert "n1 is drained (new disks)" in job.why()[0]
    client.resume("n1")
    assert len(node.claim_all()) == 2


def alternate_nodes(faulty_node, failure, healthy_node):
    """Fail every task that `faulty_node` can claim for each task that `healthy_node` runs."""
    for _ in range(10):
        faulty_node.run_all(lambda *_: failure)
        if runner := healthy_node.claim():
            runner.commit("succeeded")
    healthy_node.run_all()


def test_faulty_node_is_drained_without_consuming_retries(client, simulate):
    faulty_node, healthy_node = simulate("bad", 1), simulate("good", 1)
    job = client.submit(["true"], array="1-20", retries=1)
    alternate_nodes(faulty_node, "exit", healthy_node)
    assert job.status().counts == {"succeeded": 20}
    assert [(node.state, node.reason) for node in client.nodes()] == [
        ("drained", "tasks that failed here keep succeeding on other nodes"),
        ("up", None),
    ]


def test_node_that_cannot_launch_is_drained_even_for_tasks_without_retries(client, simulate):
    faulty_node, healthy_node = simulate("bad", 1), simulate("good", 1)
    job = client.submit(["true"], array="1-20")
    alternate_nodes(faulty_node, "launch", healthy_node)
    assert job.status().counts == {"succeeded": 20}
    assert client.nodes()[0].state == "drained"


@pytest.mark.parametrize(("outcome", "retries"), [("exit", 0), ("exit", 2), ("launch", 0)])
def test_job_that_fails_everywhere_drains_no_node(client, simulate, outcome, retries):
    nodes = [simulate("a", 1), simulate("b", 1)]
    job = client.submit(["true"], array="1-30", retries=retries)
    while any([node.run_all(lambda *_: outcome) for node in nodes]):  # noqa: C419
        pass
    assert job.status().counts == {"failed": 30}
    assert {node.state for node in client.nodes()} == {"up"}
    if outcome == "exit":
        assert {task.attempt for task in job.tasks()} == {retries + 1}


def test_node_fault_drains_node_without_failing_task(client, simulate):
    node = simulate()
    job = client.submit(["true"])
    node.claim().commit("requeued", drain_reason="cannot start tasks: out of memory")
    assert SimulatedRunner(node).commit(claim_next=True) is None
    assert job.status().counts == {"queued": 1}
    assert client.nodes()[0].reason == "cannot start tasks: out of memory"


def test_job_that_only_stopped_nodes_could_run_warns(client, simulate):
    node = simulate()
    store_nodes.set_node_state(node.connection, "n1", "leave")
    assert "n1 is stopped" in client.submit(["true"]).warnings[0]


def test_raised_per_node_limit_replaces_old_limit(client, simulate):
    node = simulate(slots=8)
    job = client.submit(["true"], array="1-50", per_node=2)
    runners = node.claim_all()
    job.alter(per_node=4)
    for runner in runners:
        runner.commit("succeeded", claim_next=True)
    assert len(node.claim_all()) == 2


def test_fault_detection_does_not_retry_ended_or_cancelled_steps(client, simulate):
    faulty_node, healthy_node = simulate("bad", 1), simulate("good", 1)
    ended = client.submit(["true"])
    faulty_node.claim().commit("launch")
    pruned = client.submit(["true"], array="1-3")
    faulty_node.claim().commit("launch")
    client.select(f"{pruned.id}.1-2").cancel()
    pruned.hold()
    client.submit(["true"], array="1-9")
    faulty_node.run_all(lambda *_: "launch")
    healthy_node.run_all()
    assert ended.status().state == "failed"
    assert pruned.status().counts == {"held": 1, "failed": 1, "cancelled": 1}


def test_fault_from_before_a_resume_does_not_drain_the_node_again(client, simulate):
    node = simulate()
    client.resume("n1")
    store_nodes.set_node_state(node.connection, "n1", "drain", "the disk was full", age=60)
    assert client.nodes()[0].state == "up"
    store_nodes.set_node_state(node.connection, "n1", "drain", "the disk is full")
    assert client.nodes()[0].state == "drained"
