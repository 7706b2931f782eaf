"""--max-mem and --max-time on simulated nodes, whose outcomes the tests choose."""

from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import farm

GIB = 2**30


def record_limits(node, get_outcome):
    """Run every task, and return the (GiB, seconds) of each attempt by ordinal."""
    limits = defaultdict(list)

    def run_task(claim, ordinal):
        limits[ordinal].append((claim.limits[0] / GIB, claim.limits[1] / 1000))
        return get_outcome(ordinal, *limits[ordinal][-1])

    node.run_all(run_task)
    return limits


def test_each_task_doubles_only_the_limit_that_it_exceeded(client, simulate):
    job = client.submit(["true"], array="0-3", mem="1G", max_mem="6G", time="10s", max_time="30s")
    needed = {0: (1, 10), 1: (3, 10), 2: (2, 25), 3: (7, 10)}

    def get_outcome(ordinal, mem, time):
        return (
            "memory" if mem < needed[ordinal][0] else "timeout" if time < needed[ordinal][1] else "succeeded"
        )

    assert record_limits(simulate(), get_outcome) == {
        0: [(1, 10)],
        1: [(1, 10), (2, 10), (4, 10)],
        2: [(1, 10), (2, 10), (2, 20), (2, 30)],
        3: [(1, 10), (2, 10), (4, 10), (6, 10)],
    }
    assert [task.reason for task in job.tasks()] == [None, None, None, "memory"]


@pytest.mark.parametrize(("reason", "expected"), [("memory", "--mem 8G"), ("timeout", "--time 40s")])
def test_suggested_retry_exceeds_the_maximum(client, simulate, reason, expected):
    job = client.submit(["true"], mem="1G", max_mem="4G", time="10s", max_time="20s")
    simulate().run_all(lambda claim, ordinal: reason)
    assert [group.retry for group in job.failures()] == [f"farm retry {job.id} {expected}"]


def test_escalated_task_allocates_its_memory_and_does_not_block_smaller_tasks(client, simulate):
    small, large = simulate("small", mem=3 * GIB), simulate("large", mem=4 * GIB)
    client.submit(["true"], node="large", mem="1G")
    blocker = large.claim()
    job = client.submit(["true"], array="0-599", mem="2G", max_mem="8G")
    small.claim().commit("memory")
    assert len(small.run_all()) == 599
    assert large.claim() is None
    assert client.check() == []
    blocker.commit("succeeded")
    runner = large.claim()
    assert {node.name: node.used_mem for node in client.nodes()} == {"small": 0, "large": 4 * GIB}
    runner.commit("memory")
    assert job.progress().counts == {"succeeded": 599, "failed": 1}  # No node has more than 4G.


def test_retries_are_kept_for_other_failures(client, simulate):
    client.submit(["true"], mem="1G", max_mem="2G", retries=1)
    limits = record_limits(simulate(), lambda _, mem, time: "memory" if mem < 2 else "exit")
    assert limits == {0: [(1, 0), (2, 0), (2, 0)]}


def test_retry_with_a_higher_limit_supersedes_the_maximum(client, simulate):
    node, job = simulate(), client.submit(["true"], mem="1G", max_mem="2G")
    record_limits(node, lambda *_: "memory")
    job.retry(max_mem="4G")
    assert record_limits(node, lambda *_: "memory") == {0: [(2, 0), (4, 0)]}
    job.retry(mem="5G")
    runner = node.claim()
    assert (runner.claim.limits, client.nodes()[0].used_mem) == (None, 5 * GIB)


def test_templates_bound_the_maximums(client, simulate):
    client.set_config("templates.default", {"limit": {"mem": "4G"}, "default": {"max_mem": "16G"}})
    with pytest.raises(farm.InputError, match="limits --mem to 4G"):
        client.submit(["true"], mem="1G", max_mem="8G")
    client.submit(["true"], mem="2G")
    assert record_limits(simulate(), lambda *_: "memory") == {0: [(2, 0), (4, 0)]}


def test_memory_stops_at_the_quota(client, simulate):
    client.set_config("quotas.default", {"mem": "3G"})
    client.submit(["true"], mem="2G", max_mem="8G")
    assert record_limits(simulate(), lambda *_: "memory") == {0: [(2, 0), (3, 0)]}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_mem": "2G"}, "add --mem"), ({"time": "2h", "max_time": "1h"}, "--max-time is below --time 2h")],
)
def test_inconsistent_maximum_is_refused(client, options, message):
    with pytest.raises(farm.InputError, match=message):
        client.submit(["true"], **options)


def test_invariants_hold_under_operations(client, simulate):
    node = simulate(mem=8 * GIB)
    actions = st.sampled_from(
        ["memory", "timeout", "exit", "succeeded", "hold", "release", "cancel", "retry"]
    )

    @settings(max_examples=15)
    @given(st.lists(st.tuples(actions, st.integers(0, 4)), min_size=10, max_size=25))
    def check(steps):
        node.send_heartbeat()
        job = client.submit(["true"], array="0-4", mem="1G", max_mem="4G", time="1m", max_time="2m")
        for action, index in steps:
            if action in ("hold", "release", "cancel", "retry"):
                getattr(client.select(f"{job.id}.{index}"), action)()
            elif runner := node.claim():
                assert client.nodes()[0].used_mem == runner.claim.limits[0]
                runner.commit(action)
        job.release()
        node.run_all()
        assert job.progress().ended
        assert client.check() == []
        client.purge(job.id)

    check()
