"""Leases and fencing in the store. Tests shift stored timestamps instead of sleeping."""

from dataclasses import replace

import pytest
import redis

import farm
from farm.store import claims, nodes, operations
from farm.store.claims import Claimant
from farm.store.operations import Target
from farm.store.packing import pack, unpack

LEASE = 120


def advance_time(server, seconds, *names, store_reachable=True):
    """Simulate `seconds` without a heartbeat from `names` or, unless `store_reachable`, from any node."""

    def shift_fields(key, field, *times):
        record = unpack(server.redis.hget(key, field))
        server.redis.hset(key, field, pack(record | {name: record[name] - seconds * 1000 for name in times}))

    shift_fields("farm:meta", "state", "reachable_since", *([] if store_reachable else ["last_heartbeat_at"]))
    for name in names:
        shift_fields("farm:nodes", name, "last_heartbeat_at")
        server.redis.zincrby("farm:node_heartbeats", -seconds * 1000, name)
        for runner in server.redis.hkeys(f"farm:claims:{name}"):
            shift_fields(f"farm:claims:{name}", runner, "expires_at")


def get_attempt_history(job):
    (task,) = job.tasks()
    return task.state, [(each.node, each.reason or each.state) for each in task.attempts]


@pytest.fixture
def two_nodes(simulate):
    return simulate("a"), simulate("b")


@pytest.fixture
def expire(server, two_nodes):
    def expire():
        advance_time(server, LEASE + 1, "a")
        two_nodes[1].send_heartbeat()

    return expire


def test_silent_node_task_is_unknown_until_lease_expires_then_requeued(client, server, two_nodes):
    a, b = two_nodes
    job = client.submit(["true"])
    a.claim()
    assert get_attempt_history(job) == ("running", [("a", "running")])
    advance_time(server, LEASE - 20, "a")
    b.send_heartbeat()
    assert get_attempt_history(job) == ("unknown", [("a", "unknown")]) and not b.claim()
    advance_time(server, 21, "a")
    b.send_heartbeat()
    b.run_all()
    assert get_attempt_history(job) == ("succeeded", [("a", "lost"), ("b", "succeeded")])
    lost = next(job.tasks()).attempts[0]
    assert (lost.exit_code, lost.started_at, lost.ended_at, lost.cpu_seconds) == (None,) * 4


def test_lost_attempt_hides_previous_result(client, two_nodes, expire):
    job = client.submit(["true"], retries=1)
    first = two_nodes[0].claim()
    first.claimant.commit_and_claim(
        first.claim.serial, [(*first.reports(["exit"])[0], b'{"loss": 1}')], serial=2, claim_next=False
    )
    for _ in range(4):
        two_nodes[0].send_heartbeat()
        assert two_nodes[0].claim()
        expire()
    assert [(row["reason"], row.get("loss")) for row in job.results()] == [("lost", None)]


def test_reruns_do_not_consume_retries_and_are_limited_to_three(client, two_nodes, expire):
    job = client.submit(["true"], retries=1)
    for _ in range(4):
        two_nodes[0].send_heartbeat()
        assert two_nodes[0].claim()
        expire()
    assert get_attempt_history(job) == ("failed", [("a", "lost")] * 4)

    job = client.submit(["true"], retries=1)
    two_nodes[0].send_heartbeat()
    two_nodes[0].claim()
    expire()
    two_nodes[1].run_all(lambda *_: "exit")
    assert get_attempt_history(job) == ("failed", [("a", "lost"), ("b", "exit"), ("b", "exit")])


def test_store_outage_restarts_every_lease(client, server, two_nodes):
    job, runner = client.submit(["true"]), two_nodes[0].claim()
    advance_time(server, 10 * LEASE, "a", "b", store_reachable=False)
    two_nodes[1].send_heartbeat()
    assert not two_nodes[1].claim() and runner.renew() == "continue"
    runner.commit("succeeded")
    assert get_attempt_history(job) == ("succeeded", [("a", "succeeded")])


def test_shorter_lease_setting_does_not_shorten_granted_lease(client, server, two_nodes):
    job = client.submit(["true"])
    two_nodes[0].claim()
    client.set_config("lease", 20)
    advance_time(server, 60, "a")
    two_nodes[1].send_heartbeat()
    assert get_attempt_history(job)[0] == "unknown"


def test_reconnected_node_resumes_its_attempt(client, two_nodes, expire):
    job, runner = client.submit(["true"]), two_nodes[0].claim()
    expire()
    assert get_attempt_history(job)[0] == "queued"
    two_nodes[0].send_heartbeat()
    assert runner.renew() == "continue" and not two_nodes[1].claim()
    runner.commit("succeeded")
    assert get_attempt_history(job) == ("succeeded", [("a", "succeeded")])


def test_late_report_counts_without_newer_attempt(client, two_nodes, expire):
    job, runner = client.submit(["true"]), two_nodes[0].claim()
    expire()
    runner.commit("exit")
    assert get_attempt_history(job) == ("failed", [("a", "exit")])


def test_late_report_after_newer_attempt_updates_only_its_record(client, two_nodes, expire):
    job, old = client.submit(["true"]), two_nodes[0].claim()
    expire()
    new = two_nodes[1].claim()
    assert old.renew() == "lost"
    old.commit("exit")
    assert get_attempt_history(job) == ("running", [("a", "exit"), ("b", "running")])
    new.commit("succeeded")
    assert get_attempt_history(job)[0] == "succeeded"


@pytest.mark.parametrize("outcome", ["reports", "removed"])
def test_no_rerun_task_stays_unknown(client, two_nodes, expire, outcome):
    job, runner = client.submit(["true"], no_rerun=True), two_nodes[0].claim()
    expire()
    assert get_attempt_history(job) == ("unknown", [("a", "unknown")]) and not job.status().final
    runner.commit("succeeded") if outcome == "reports" else client.remove_node("a")
    expected = ("succeeded", [("a", "succeeded")]) if outcome == "reports" else ("failed", [("a", "lost")])
    assert get_attempt_history(job) == expected


def test_unconfirmed_cancel_names_silent_node(client, server, two_nodes, expire):
    job, runner = client.submit(["true"]), two_nodes[0].claim()
    advance_time(server, 20, "a")
    with pytest.raises(farm.UnconfirmedError, match="silent node a"):
        job.cancel()
    expire()
    assert get_attempt_history(job)[0] == "unknown" and runner.renew() == "cancelled"
    runner.commit("cancelled")
    assert get_attempt_history(job)[0] == "cancelled"


def test_commit_is_idempotent(client, two_nodes):
    job, runner = client.submit(["true"], array="1-2"), two_nodes[0].claim()
    reports = runner.reports(["succeeded"])
    first, again = (runner.claimant.commit_and_claim(1, reports, serial=2, claim_next=True) for _ in range(2))
    assert first.ordinals == again.ordinals == [1]
    assert [len(task.attempts) for task in job.tasks()] == [1, 1]


def test_delayed_request_claims_nothing(client, two_nodes):
    claimant = Claimant(two_nodes[0].connection, "a", "slow")
    assert claimant.commit_and_claim(serial=2, claim_next=True) is None
    job = client.submit(["true"])
    assert claimant.commit_and_claim(serial=1, claim_next=True) is None
    assert claimant.commit_and_claim(serial=4, claim_next=True)
    assert claimant.commit_and_claim(serial=3) is None
    assert get_attempt_history(job)[0] == "running"


def test_lost_claim_reply_consumes_no_attempt(client, two_nodes):
    job, claimant = client.submit(["true"]), Claimant(two_nodes[0].connection, "a", "deaf")
    claimant.commit_and_claim(serial=1, claim_next=True)
    assert claimant.commit_and_claim(serial=2, claim_next=True).numbers == [1]
    assert get_attempt_history(job) == ("running", [("a", "running")])


def test_node_name_is_reusable_only_after_leases_expire(client, server, two_nodes):
    a, other = two_nodes[0], replace(two_nodes[0].member, instance="other")
    job = client.submit(["true"])
    a.claim()
    for seconds in (0, LEASE - 20):
        advance_time(server, seconds, "a")
        with pytest.raises(farm.RefusedError, match="already in the farm"):
            nodes.register_node(a.connection, other, None)
    advance_time(server, 21, "a")
    nodes.register_node(a.connection, other, None)
    assert a.send_heartbeat() is None and claims.read_node_claims(a.connection, "a", "a") == {}
    assert Claimant(a.connection, "a", "old", "a").commit_and_claim(serial=1, claim_next=True) is None
    assert get_attempt_history(job) == ("queued", [("a", "lost")])


def test_lost_reply_never_makes_two_jobs(client, monkeypatch):
    client.nodes()
    evaluate, lost = client.transport.connection._call_function, []

    def drop_first_reply(name, *arguments):
        reply = evaluate(name, *arguments)
        if name == "submit_job" and not lost:
            lost.append(reply)
            raise redis.ConnectionError
        return reply

    monkeypatch.setattr(client.transport.connection, "_call_function", drop_first_reply)
    assert client.submit(["true"]).id == 1 and lost
    assert client.select().job_ids == [1]


def test_interrupted_command_reply_is_discarded(client, server, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    connection = client.transport.connection
    connection.open()
    monkeypatch.setattr(connection.redis, "parse_response", interrupt)
    with pytest.raises(KeyboardInterrupt):
        connection.execute_command("BLPOP", "nothing", 5)
    assert connection.execute_command("ECHO", "mine") == b"mine"


def test_operation_reaches_more_claims_than_one_script_budget(client, server, simulate):
    node, job = simulate(slots=1200), client.submit(["true"], array="1-2000")
    runners = node.claim_all()
    for action, order in ("signal", {"number": 10}), ("cancel", None):
        server.redis.config_resetstat()
        operations.start_operation(
            node.connection, action, [Target(f"{job.id}:1", whole_job=True)], signal=order
        )
        assert server.redis.info("commandstats")["cmdstat_fcall"]["calls"] > 1
        assert len(node.send_heartbeat().recalled) == 1200
        replies = [each.claimant.renew_lease(each.serial, each.claim.ordinals[0]) for each in runners]
        decision = "continue" if order else "cancelled"
        assert {(reply[0], len(reply[2])) for reply in replies} == {(decision, 1)}
    assert not server.redis.keys("farm:operation:*:unchecked_claims")


def test_listings_agree_on_more_running_tasks_than_one_script_reads(client, simulate):
    # The claims are searched for the name of one of their fields.
    crowd = [simulate(name, slots=700) for name in ("a", "b", "first", "z")]
    job = client.submit(["true"], array="1-3000", per_node="first=700")
    for node in crowd:
        node.send_heartbeat()
        node.claim_all()
    listed = {held.ordinal + 1: node.name for node in client.nodes() for held in node.running}
    assert len(listed) == 2800
    assert {task.index: task.node for task in job.tasks() if task.node} == listed
    assert next(client.select(f"{job.id}.1500").tasks()).node == "first"


def test_idempotency_key_returns_same_job_or_conflicts(client):
    job = client.submit(["true"], key="k")
    assert client.submit(["true"], key="k").id == job.id
    with pytest.raises(farm.RefusedError, match="specified differently"):
        client.submit(["false"], key="k")
    with farm.Client(owner="ada") as other:
        assert other.submit(["false"], key="k").id != job.id


def test_wiped_store_rejects_old_reports(client, server, two_nodes):
    client.submit(["true"])
    runner = two_nodes[0].claim()
    server.redis.flushall()
    with farm.Client() as fresh:
        job = fresh.submit(["true"])
        with pytest.raises(farm.RefusedError, match="wiped or replaced"):
            runner.commit("succeeded")
        assert job.id == 1 and get_attempt_history(job) == ("queued", [])


def test_task_that_has_failed_as_lost_is_not_resumed(client, two_nodes, expire):
    client.set_config("reruns", 0)
    job = client.submit(["true"])
    follower = client.submit(["true"], after_any=job)
    runner = two_nodes[0].claim()
    expire()
    assert follower.status().state == "queued"
    two_nodes[0].send_heartbeat()
    assert runner.renew() == "lost"
    assert get_attempt_history(job) == ("failed", [("a", "lost")])
