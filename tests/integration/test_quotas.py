"""Quotas, fair share, preemption and shared GPUs, on simulated nodes."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import farm
from farm.model.config import Config
from farm.model.quotas import describe_quota
from farm.protocol.changes import ChangeTasks
from farm.protocol.identity import GetIdentity
from farm.service.dispatch import Principal, handle_request
from farm.store.packing import pack, unpack
from farm.store.schema import functions
from tests.support.simulation import SimulatedNode
from tests.support.waiting import wait_until


@pytest.fixture
def ann(client):
    with farm.Client(client.url, owner="ann") as owner_client:
        yield owner_client
    assert client.check() == []


@pytest.fixture
def bob(client):
    with farm.Client(client.url, owner="bob") as owner_client:
        yield owner_client


def get_explanation(job):
    return "\n".join(job.why())


def list_jobs(runners):
    return [runner.claim.job for runner in runners]


@pytest.mark.parametrize(
    ("key", "limit", "options", "expected_use"),
    [
        ("cpus", 5, {"cpus": 2}, "4 of 5 CPUs"),
        ("gpus", 1, {"gpus": 0.5}, "1 of 1 GPU"),
        ("mem", "2G", {"mem": "1G"}, "2G of 2G of memory"),
    ],
)
def test_quota_limits_running_tasks_of_one_owner(ann, bob, simulate, key, limit, options, expected_use):
    node = simulate(slots=16, gpus=list("0123"))
    job = ann.submit(["true"], array=range(6), **options)
    first = node.claim()
    ann.set_config(f"quotas.default.{key}", limit)
    assert len(node.claim_all()) == 1
    assert f"the quota of ann has no room for it, with {expected_use} in use" in get_explanation(job)
    other = bob.submit(["true"], **options)
    assert list_jobs(node.claim_all()) == [other.id]
    assert first.commit("succeeded", claim_next=True).job == job.id
    ann.set_config("quotas.default", "")
    assert node.claim_all()


def test_request_beyond_quota_is_refused(ann):
    ann.set_config("quotas.default", "{ cpus = 2, priority = -1 }")
    ann.set_config("quotas.ann.cpus", 4)
    with pytest.raises(farm.RefusedError, match="needs 5 CPUs, but the quota of ann is 4 CPUs"):
        ann.submit(["true"], cpus=5)
    with pytest.raises(farm.RefusedError, match="limits --priority to -1"):
        ann.submit(["true"], priority=0)
    assert ann.submit(["true"], cpus=5, preemptible=True).status().steps[0].priority == -1


def test_exclusive_task_counts_all_cpus_of_its_node(ann, simulate):
    ann.set_config("quotas.ann.cpus", 4)
    large, small = simulate("large", 8), simulate("small", 4)
    job = ann.submit(["true"], exclusive=True)
    assert not large.claim()
    assert "large has more CPUs than its owner's quota" in get_explanation(job)
    assert small.claim()


def test_small_tasks_do_not_starve_a_larger_one_of_quota(ann, simulate):
    ann.set_config("quotas.ann.cpus", 2)
    node, small = simulate(slots=8), ann.submit(["true"], array=range(9))
    first, second = node.claim_all()
    large = ann.submit(["true"], cpus=2, priority=1)
    assert not first.commit("succeeded", claim_next=True)
    assert f"is kept for job {large.id}" in get_explanation(small)
    assert second.commit("succeeded", claim_next=True).job == large.id


def test_shares_divide_the_slots(ann, bob, simulate):
    ann.set_config("fair_share.shares.ann", 3)
    node = simulate(slots=8)
    first, second = ann.submit(["true"], array=range(20)), bob.submit(["true"], array=range(20))
    assert Counter(list_jobs(node.claim_all())) == {first.id: 6, second.id: 2}


@pytest.mark.parametrize(("half_life_count", "expected_slots"), [(0, 1), (1, 3), (2, 4)])
def test_past_usage_decays(ann, bob, server, simulate, half_life_count, expected_slots):
    ann.set_config("fair_share.half_life", "1d")
    node = simulate(slots=10)
    job, other = ann.submit(["true"], array=range(20)), bob.submit(["true"], array=range(20))
    state, owner = (
        unpack(server.redis.hget("farm:meta", "state")),
        unpack(server.redis.hget("farm:owners", "ann")),
    )
    past = state["fair_share"]["enabled_at"] - half_life_count * 86_400_000
    state["fair_share"]["enabled_at"] = past
    server.redis.hset("farm:meta", "state", pack(state))
    server.redis.hset("farm:owners", "ann", pack(owner | {"average_cpus": 8.0, "averaged_at": past}))
    runners = [node.claim()]
    assert list_jobs(runners) == [other.id]
    assert list_jobs(node.claim_all()).count(job.id) == expected_slots


def test_finished_work_counts_as_past_usage(ann, bob, simulate):
    ann.set_config("fair_share.half_life", "1h")
    node, job = simulate(slots=1), ann.submit(["true"], array=range(2))
    runner, other = node.claim(), bob.submit(["true"])
    assert f"job {other.id} of bob goes first, because bob has used less" in get_explanation(job)
    assert runner.commit("succeeded", claim_next=True).job == other.id


def test_why_names_a_higher_priority(ann, bob, simulate):
    node, job = simulate(slots=1), ann.submit(["true"], array=range(2))
    node.claim()
    urgent = bob.submit(["true"], priority=5)
    assert f"job {urgent.id} of bob goes first, because it has a higher priority" in get_explanation(job)
    assert "goes first" not in get_explanation(urgent)


def test_only_the_needed_youngest_tasks_are_preempted(ann, bob, simulate):
    ann.set_config("quotas.ann.cpus", 1)
    node, spare = simulate("n1", 4), simulate("n2", 4)
    ann.submit(["true"], array=range(20), preemptible=True, priority=1000)
    runners, spare_runners = node.claim_all(), spare.claim_all()
    job = bob.submit(["true"], cpus=2, priority=-1000)
    for _ in range(2):
        node.send_heartbeat()
        spare.send_heartbeat()
    assert [runner.renew() for runner in runners] == ["continue"] * 2 + ["preempted"] * 2
    assert {runner.renew() for runner in spare_runners} == {"continue"}
    assert "n1 is requeuing preemptible tasks for it" in get_explanation(job)
    assert ann.check() == []
    assert not runners[2].commit("requeued", claim_next=True)
    assert runners[3].commit("requeued", claim_next=True).job == job.id


def test_nothing_is_preempted_needlessly(ann, bob, simulate):
    ann.set_config("quotas.bob.cpus", 2)
    node = simulate("n1", 2)
    bob.submit(["true"])
    ann.submit(["true"], preemptible=True)
    runners = node.claim_all()
    ann.submit(["true"], cpus=2)  # It would not fit beside bob's task.
    bob.submit(["true"], preemptible=True, priority=9)
    node.send_heartbeat()
    simulate("n2", 1)
    bob.submit(["true"], priority=1)  # It fits on n2.
    node.send_heartbeat()
    assert {runner.renew() for runner in runners} == {"continue"}


def test_fractions_fill_one_gpu_and_do_not_starve_a_whole_one(ann, simulate):
    node = simulate(slots=16, gpus=["0", "1"])
    ann.submit(["true"], array=range(30), gpus=1 / 3)
    runners = node.claim_all()
    assert [runner.claim.gpus for runner in runners] == [["0"]] * 3 + [["1"]] * 3
    whole = ann.submit(["true"], gpus=1, priority=1)
    node.send_heartbeat()
    claims = [runner.commit("succeeded", claim_next=True) for runner in runners[:3]]
    assert [claim and claim.job for claim in claims] == [None, None, whole.id]


@pytest.mark.parametrize(
    "options",
    [
        {"gpus": 1.5},
        {"gpus": "0.00001"},
        {"gpus": -0.5},
        {"gpus": float("nan")},
        {"preemptible": True, "no_rerun": True},
        {"preemptible": True, "grace": "1h"},
    ],
)
def test_invalid_options_are_refused(client, options):
    with pytest.raises(farm.InputError, match=f"--{next(iter(options))}"):
        client.submit(["true"], **options)


def test_configuration_round_trips():
    document = {
        "quotas": {"default": {"cpus": 64, "gpus": 0.5, "mem": "256G", "priority": 0}, "a.b": {"gpus": 0}},
        "fair_share": {"half_life": "1d", "shares": {"nightly": 2}},
    }
    config = Config.from_document(document)
    assert Config.from_document(config.to_document()) == Config.from_dict(config.to_dict()) == config
    assert config.with_setting("quotas.a.b.gpus", "2").quotas["a.b"].gpus == 2


job_shapes = st.fixed_dictionaries(
    {
        "array": st.integers(1, 4).map(range),
        "cpus": st.integers(1, 3),
        "gpus": st.sampled_from([0, 0, 0.25, 0.6, 1]),
        "preemptible": st.booleans(),
        "priority": st.integers(0, 1),
    }
)


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.sampled_from(["ann", "bob"]), job_shapes) | st.integers(0, 9), min_size=5, max_size=20
    )
)
def test_quotas_hold_and_every_task_runs_once(server, actions):
    server.redis.flushall()
    clients = {name: farm.Client(server.url, owner=name) for name in ("ann", "bob")}
    clients["ann"].set_config("quotas.default", "{ cpus = 3, gpus = 1 }")
    clients["ann"].set_config("fair_share.shares.bob", 2)
    nodes = [SimulatedNode(server.url, name, 4, gpus=["0", "1"]) for name in ("n1", "n2")]
    jobs, runners, successes = {}, [], Counter()

    def schedule_and_check():
        for node in nodes:
            runners.extend(node.claim_all())
        for node in nodes:
            node.send_heartbeat()
        for runner in runners:
            if runner.renew() == "preempted":
                assert jobs[runner.claim.job][1]["preemptible"]
                runner.commit("requeued", claim_next=True)
        runners[:] = [runner for runner in runners if runner.claim]
        used = Counter()
        for runner in runners:
            owner, shape = jobs[runner.claim.job]
            used.update({(runner.node.name, gpu): shape["gpus"] for gpu in runner.claim.gpus})
            if not shape["preemptible"]:
                used.update({(owner, "cpus"): shape["cpus"], (owner, "gpus"): shape["gpus"]})
        assert all(amount <= (3 if name == "cpus" else 1) for (_, name), amount in used.items())

    def finish_task(index):
        runner = runners.pop(index % len(runners))
        successes[runner.claim.job] += 1
        runner.commit("succeeded")

    for action in actions:
        if isinstance(action, tuple):
            jobs[clients[action[0]].submit(["true"], **action[1]).id] = action
        elif runners:
            finish_task(action)
        schedule_and_check()
    assert clients["ann"].check() == []
    while runners:
        finish_task(0)
        schedule_and_check()
    assert successes == {job.job: job.total for job in clients["ann"].select(user="all").jobs()}
    for closable in (*clients.values(), *(node.connection for node in nodes)):
        closable.close()


def test_waiting_task_lends_its_quota_to_its_child(ann, simulate):
    ann.set_config("quotas.ann.cpus", 1)
    node = simulate(slots=4)
    ann.submit(["true"])
    parent, child = node.claim(), ann.submit(["true"], array=range(2))
    assert not node.claim()
    request = {"node": node.name, "runner": parent.claimant.runner, "children": [child.id], "waiting": True}
    functions.REPORT_NESTING.call(node.connection, request)
    parent.claimant.renew_lease(parent.claim.serial, 0, idle=True)
    assert list_jobs(node.claim_all()) == [child.id]


def test_alter_obeys_the_quota_and_whoami_shows_it(ann, simulate):
    ann.set_config("quotas.ann", "{ cpus = 4, priority = 1 }")
    job = ann.submit(["true"], array=range(9), cpus=3, gpus=0.25)
    simulate(slots=8, gpus=["0"]).claim_all()
    for options in ({"priority": 2}, {"cpus": 5}):
        with pytest.raises(farm.RefusedError, match="the quota of ann"):
            job.alter(**options)
    status = ann.transport.send(GetIdentity()).quota_status
    assert describe_quota(status) == "3 of 4 CPUs, 0.25 GPUs, 0B of memory, priority up to 1"


def test_only_an_administrator_extends_past_a_limit(ann, simulate):
    ann.set_config("templates.default.limit.time", "2h")
    job, node = ann.submit(["true"], array=range(2), time="10m"), simulate()
    first, second = node.claim_all()
    ann.drain("n1", at="+90m")

    def extend_task(time, is_admin=False):
        request = ChangeTasks(ann.select(f"{job.id}.0").query, "alter", options={"time": time})
        with ThreadPoolExecutor(1) as pool:
            principal = Principal("ann", is_admin=is_admin)
            future = pool.submit(handle_request, ann.transport.connection, principal, request)
            # The request returns once the recalled runner has renewed its lease.
            wait_until(lambda: first.renew() and future.done(), "the confirmation")
        return future.result().tasks

    def read_limit(runner):
        return runner.claimant.renew_lease(runner.claim.serial, runner.claim.ordinals[0]).time_limit

    assert (extend_task("5m"), extend_task("1h"), read_limit(first)) == (0, 1, 3600)
    with pytest.raises(farm.RefusedError, match="begins its maintenance"):
        extend_task("2h")
    with pytest.raises(farm.RefusedError, match="only an administrator"):
        extend_task("3h")
    assert (extend_task("3h", is_admin=True), read_limit(first), read_limit(second)) == (1, 10800, 0)
