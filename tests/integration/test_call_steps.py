"""The store's side of Python calls, with simulated nodes: growth, withdrawal and interpreters' claims."""

import pytest

import farm
from farm.client.executor.pool import build_call_job
from farm.model.calls import START, Payload, ResultPosition
from farm.store.calls import CallStep
from farm.store.packing import pack, unpack
from tests.support.waiting import wait_until

FUNCTION = "f" * 32


@pytest.fixture
def open_step(client):
    def open_step(count, **options):
        job = client.submit_spec(build_call_job(options, "token", initializer=False))
        step = CallStep(job.transport.connection, job.id, "token")
        add_payloads(step, 0, count)
        return job, step

    return open_step


def add_payloads(step, first, count):
    step.add_calls(first, [Payload(FUNCTION, b"arguments")] * count, {FUNCTION: b"function"})


def test_add_calls_is_idempotent_and_requires_token(open_step, simulate):
    job, step = open_step(200)
    node = simulate()
    assert len(node.run_all()) == 200
    for _ in range(2):
        add_payloads(step, 200, 100)
    assert node.run_all() == [(job.id, ordinal) for ordinal in range(200, 300)]
    with pytest.raises(farm.NotFoundError):
        add_payloads(CallStep(step.connection, job.id, "other"), 300, 1)
    assert (job.status().state, job.status().counts) == ("waiting", {"succeeded": 300})


def test_call_that_was_ever_claimed_is_not_withdrawn(open_step, simulate):
    job, step = open_step(3, retries=1)
    first, _ = simulate().claim_all()
    first.commit("exit")
    step.withdraw_calls([0, 1, 2])
    assert [task.state for task in job.tasks()] == ["queued", "running", "cancelled"]
    assert step.read_results(START)[1] == {}


def test_job_ends_only_after_its_interpreter(client, open_step, simulate):
    job, step = open_step(1)
    runner = simulate().claim()
    assert runner.commit("succeeded", claim_next=True, interpreter_age="old").idle == "stay"
    step.renew_submitter([], START, accepts_calls=False, done=False)
    assert runner.commit(claim_next=True, interpreter_age="old").idle == "leave"
    assert (job.status().final, client.nodes()[0].used_slots, client.check()) == (False, 1, [])
    assert runner.commit(claim_next=True) is None
    assert (job.status().state, client.nodes()[0].used_slots) == ("succeeded", 0)


@pytest.mark.parametrize(
    ("warm", "priority", "stays"), [("young", 0, True), ("young", 1, False), ("old", 0, False)]
)
def test_young_interpreter_keeps_slot_against_equal_priority(
    client, open_step, simulate, warm, priority, stays
):
    job, _ = open_step(3)
    node = simulate()
    runner, _ = node.claim_all()
    client.submit(["true"], priority=priority)
    claim = runner.commit("succeeded", claim_next=True, interpreter_age=warm)
    assert (claim.job, claim.ordinals, claim.idle) == (
        (job.id, [2], None) if stays else (job.id, [], "leave")
    )


def test_interpreter_keeps_gpu_and_exits_after_alter(open_step, simulate):
    job, _ = open_step(5, gpus=1)
    first, second = simulate(gpus=["a", "b"]).claim_all()
    first.commit("succeeded")
    assert second.commit("succeeded", claim_next=True, interpreter_age="old").gpus == ["b"]
    job.alter(gpus=2)
    claim = second.commit("succeeded", claim_next=True, interpreter_age="old")
    assert (claim.idle, claim.gpus) == ("leave", ["b"])


def test_new_call_wakes_an_idle_interpreter_and_sends_no_dispatch_message(server, open_step, simulate):
    _, step = open_step(1)
    node = simulate(slots=4)
    runner = node.claim()
    runner.commit("succeeded", claim_next=True, interpreter_age="old")
    server.redis.delete("farm:pending_dispatches", *server.redis.keys("farm:celery:*"))
    add_payloads(step, 1, 1)
    assert server.redis.keys("farm:celery:*") == []
    assert list(node.send_heartbeat().recalled) == [runner.claimant.runner]


def test_purge_deletes_calls_and_results(client, server, open_step, simulate):
    job, _ = open_step(3)
    simulate().claim().commit("succeeded")
    job.cancel()
    keys = [f"farm:calls:{job}:1", f"farm:call_results:{job}:1"]
    assert [server.redis.ttl(key) > 0 for key in keys] == [True, True]
    client.purge(job)
    assert server.redis.exists(*keys) == 0


def test_large_arguments_bypass_lua_and_are_deleted(server, open_step):
    job, step = open_step(1)
    large, key = bytes(2**20), f"farm:calls:{job}:1"
    for _ in range(2):
        step.add_calls(1, [Payload("g" * 32, large)], {"g" * 32: large + b"g"})
    assert (step.read_arguments(1), step.read_shared_value("g" * 32), job.status().total) == (
        large,
        large + b"g",
        2,
    )
    assert server.redis.hstrlen(key, "token1+") == len(large)
    with pytest.raises(farm.NotFoundError):
        CallStep(step.connection, job.id, "other").add_calls(2, [Payload(FUNCTION, large)], {})
    step.renew_submitter(["1", "1+", "g" * 32], START, accepts_calls=True, done=False)
    assert sorted(server.redis.hkeys(key)) == [b"0", FUNCTION.encode()]


def test_large_result_bypasses_lua_unless_staging_fails(server, open_step, simulate):
    (job, step), large = open_step(1, retries=1), bytes(2**20)
    runner = simulate().claim()
    for number, outcome in enumerate(["exit", "succeeded"], 1):
        runner.result = step.store_large_result(0, number, large + outcome.encode())
        assert len(runner.result) < 100
        runner.commit(outcome, claim_next=True)
    read, answers = step.read_results(START)
    assert (read.size, answers) == (2**20 + 9, {0: large + b"succeeded"})
    assert server.redis.hlen(f"farm:calls:{job}:1") == 2
    assert step.store_large_result(1, 1, large) is large
    server.redis.config_set("maxmemory", 1)
    assert step.store_large_result(0, 3, large) is large
    server.redis.config_set("maxmemory", 0)


def run_calls_with_large_results(node):
    """Run calls that return 15M each, until the store grants no more claims."""
    node.send_heartbeat()  # On a loaded machine, the previous calls can outlast the silence timeout.
    runner = node.claim()
    while runner and runner.claim:
        runner.result = bytes(15 * 2**20)
        runner.commit("succeeded", claim_next=True)


@pytest.mark.parametrize("condition", ["room", "a week"])
def test_uncollected_results_apply_backpressure(client, server, open_step, simulate, condition):
    (job, step), node = open_step(8), simulate()
    step.renew_submitter([], START, accepts_calls=False, done=False)
    run_calls_with_large_results(node)
    assert (job.status().counts, client.check()) == ({"succeeded": 5, "queued": 3}, [])
    assert any("yet to collect the results" in line for line in job.why())
    first = step.connection.execute_command("XRANGE", f"farm:call_results:{job}:1", "-", "+", "COUNT", 1)[0][
        0
    ]
    for _ in range(2):
        step.renew_submitter([], ResultPosition(first.decode(), 15 * 2**20), accepts_calls=False, done=False)
    run_calls_with_large_results(node)
    assert job.status().counts == {"succeeded": 6, "queued": 2}
    client.set_config("lease", "2s")
    wait_until(lambda: (node.send_heartbeat(), any("has been silent" in line for line in job.why()))[1])
    assert node.claim() is None
    if condition == "room":
        server.redis.config_set("maxmemory", 2**30)
    else:
        record = unpack(server.redis.hget(f"farm:job:{job}", f"{job}:1"))
        server.redis.hset(
            f"farm:job:{job}",
            f"{job}:1",
            pack(record | {"submitter_silent_since": record["submitter_silent_since"] - 7 * 86_400_000}),
        )
    wait_until(lambda: (node.send_heartbeat(), run_calls_with_large_results(node), job.status().final)[2])
    kept = [bool(answer) for answer in step.read_results(START)[1].values()]
    assert kept == [True] * 5 + [condition == "room"] * 2
    assert server.redis.ttl(f"farm:call_results:{job}:1") > 6 * 86_400


def test_failed_calls_on_faulty_node_are_not_retried(open_step, simulate):
    (job, _), bad, good = open_step(4), simulate("bad"), simulate("good")
    for _ in range(3):
        bad.claim().commit("launch")
    good.run_all()
    assert [task.state for task in job.tasks()] == ["failed", "failed", "succeeded", "succeeded"]


def test_skipped_calls_are_never_requeued(client, open_step, simulate):
    first, node = client.submit(["false"]), simulate()
    job, _ = open_step(2, after=first)
    node.run_all(lambda *_: "exit")
    first.retry()
    assert node.run_all() == [(first.id, 0)]
    assert (job.status().state, job.status().counts) == ("skipped", {"skipped": 2})


@pytest.mark.parametrize("report", ["lost", "late", "inline"])
def test_unreported_staged_result_is_deleted(client, server, open_step, simulate, report):
    (job, step), large, other = open_step(1), bytes(2**20), simulate("other")
    client.set_config("lease", "2s")
    runner = simulate().claim()
    name = step.store_large_result(0, 1, large)
    if report == "late":
        wait_until(lambda: (other.send_heartbeat(), other.run_all())[1])
    runner.result = {"lost": None, "late": name, "inline": large}[report]
    runner.commit("lost" if report == "lost" else "succeeded")
    assert not server.redis.hexists(f"farm:calls:{job}:1", name)


@pytest.mark.parametrize("failed_before", [True, False])
def test_job_skipped_before_first_call_ends_as_skipped(client, simulate, failed_before):
    first, node = client.submit(["false"]), simulate()
    if failed_before:
        node.run_all(lambda *_: "exit")
    job = client.submit_spec(build_call_job({"after": first}, "token", initializer=False))
    follower = client.submit(["true"], after=job)
    node.run_all(lambda *_: "exit")
    assert (job.status().state, follower.status().state) == ("skipped", "skipped")
