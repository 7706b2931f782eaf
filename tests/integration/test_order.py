"""Scheduling order: priority, fair share, reservations, backfill and batching."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import farm
from benchmarks.claimants import Claimants
from tests.support.waiting import wait_until
from workers.runner.lease import compute_batch_window


@pytest.fixture
def other(client):
    with farm.Client(owner="other") as other:
        yield other


def count_slots(runners):
    return Counter(runner.claim.job for runner in runners)


def test_priority_outranks_age_and_fair_share(client, other, simulate):
    low, plain = client.submit(["true"], priority=-1), other.submit(["true"])
    high = client.submit(["true"], array="1-2", priority=5, mem="1M")
    assert [job for job, _ in simulate(slots=1).run_all()] == [high.id, high.id, plain.id, low.id]


def test_higher_priority_takes_the_next_slot_from_a_running_array(client, simulate):
    client.submit(["true"], array="1-1000")
    runner = simulate(slots=1).claim()
    urgent = client.submit(["true"], hold=True)
    urgent.alter(priority=1)
    urgent.release()
    assert runner.commit("succeeded", claim_next=True).job == urgent.id


def test_slots_are_shared_between_owners_and_then_between_their_jobs(client, other, simulate):
    mine = [client.submit(["true"], array="1-100", mem=f"{size}M").id for size in (1, 1, 2)]
    theirs = other.submit(["true"], array="1-100").id
    assert count_slots(simulate(slots=12).claim_all()) == dict.fromkeys(mine, 2) | {theirs: 6}


def test_job_of_many_steps_gets_one_share(client, simulate):
    large_job = client.submit_steps(
        {f"s{letter}": {"command": ["true"], "array": "1-9"} for letter in "abcdef"}
    )
    plain = client.submit(["true"], array="1-100")
    assert count_slots(simulate(slots=6).claim_all()) == {large_job.id: 3, plain.id: 3}


@pytest.mark.parametrize("owner", ["same", "other"])
def test_on_one_slot_a_small_job_does_not_wait_for_a_huge_array(client, other, simulate, owner):
    huge = client.submit(["true"], array="1-10000000")
    runner = simulate(slots=1).claim()
    small = (other if owner == "other" else client).submit(["true"])
    wait_until(lambda: runner.commit("succeeded", claim_next=True).job == small.id, "the small job's turn")
    assert runner.commit("succeeded", claim_next=True).job == huge.id


def test_equal_jobs_run_in_the_order_of_submission(client, simulate):
    ids = [client.submit(["true"]).id for _ in range(12)]
    assert [job for job, _ in simulate(slots=1).run_all()] == ids


def test_owners_limit_leaves_the_slots_to_others(client, other, simulate):
    client.set_config(f"owners.{client.owner}", 2)
    mine, theirs = client.submit(["true"], array="1-9"), other.submit(["true"], array="1-9")
    assert count_slots(simulate(slots=8).claim_all()) == {mine.id: 2, theirs.id: 6}
    assert "limit of 2 running tasks" in mine.why()[0]


@pytest.mark.parametrize("large_job", [{"cpus": 4}, {"exclusive": True}, {"mem": "4G"}, {"gpus": 4}])
def test_small_tasks_cannot_starve_large_task(client, simulate, large_job):
    node = simulate(slots=4, mem=4 << 30, gpus=list("0123"))
    client.submit(["true"], array="1-1000", mem="1G", gpus=1)
    runners = node.claim_all()
    job = client.submit(["true"], **large_job)
    assert [runner.commit("succeeded", claim_next=True) for runner in runners[:3]] == [None] * 3
    assert client.nodes()[0].reserved_for == f"{job.id}:main"
    assert runners[3].commit("succeeded", claim_next=True).job == job.id


def test_large_task_reserves_one_node_and_why_reports_it(client, simulate):
    nodes = [simulate(f"calc{number}", 4, groups=["fast"]) for number in (1, 2, 3)]
    small = client.submit(["true"], array="1-1000")
    runners = [node.claim_all() for node in nodes]
    large_job = client.submit(["true"], cpus=4, group="fast")
    client.drain("calc3", "repairs")
    assert [runner.commit("succeeded", claim_next=True) for runner in runners[0][:2]] == [None, None]
    assert runners[1][0].commit("succeeded", claim_next=True).job == small.id
    assert large_job.why() == [
        f"{large_job.id}: 1 queued: needs 4 CPUs in group fast; calc1 has 2 CPUs free and is reserved for it;"
        " calc2 has 0 CPUs free; calc3 is drained (repairs)"
    ]
    large_job.cancel()
    assert len(nodes[0].claim_all()) == 2


def test_backfill_admits_only_tasks_that_end_in_time(client, simulate):
    node = simulate(slots=4)
    client.submit(["true"], time="1h")
    node.claim()
    client.submit(["true"], cpus=4)
    client.submit(["true"])
    client.submit(["true"], time="2h")
    short = client.submit(["true"], time="10m")
    assert count_slots(node.claim_all()) == {short.id: 1}


def test_task_that_waits_for_a_gpu_does_not_idle_the_cpus(client, simulate):
    node = simulate(slots=4, gpus=["0"])
    gpu, plain = client.submit(["true"], array="1-5", gpus=1), client.submit(["true"], array="1-5")
    assert count_slots(node.claim_all()) == {gpu.id: 1, plain.id: 3}


def test_unschedulable_jobs_do_not_block_schedulable_jobs(client, simulate):
    simulate("gpu", 1, gpus=["0"])
    node = simulate("plain", 1)
    for size in range(1, 120):
        client.submit(["true"], gpus=1, mem=f"{size}M")
        client.submit(["true"], cpus=99, mem=f"{size}M")
    job = client.submit(["true"])
    assert node.claim().claim.job == job.id


def test_many_classes_waiting_for_gpu_do_not_block_other_jobs(client, simulate):
    node = simulate(slots=2, gpus=["0"])
    for minutes in range(1, 120):
        client.submit(["true"], gpus=1, time=f"{minutes}m")
    job = client.submit(["true"])
    assert job.id in count_slots(node.claim_all())


def test_reservation_is_dropped_if_it_exceeds_node_lifetime(client, simulate):
    node = simulate(slots=2, lifetime=3601)
    client.submit(["true"])
    node.claim()
    client.submit(["true"], exclusive=True, time="1h")
    small = client.submit(["true"])
    assert wait_until(node.claim, "the reservation to lapse").claim.job == small.id


def test_claim_skips_long_cancelled_range(client, server, simulate):
    job = client.submit(["true"], array="1-200000")
    client.select(f"{job.id}.600-199998").cancel()
    node = simulate(slots=1)
    server.redis.config_resetstat()
    assert [ordinal + 1 for _, ordinal in node.run_all()] == [*range(1, 600), 199999, 200000]
    assert server.redis.info("commandstats")["cmdstat_hget"]["calls"] < 601 * 8


def test_job_inherits_duration_estimate_from_job_with_same_name(client, simulate):
    for name, array in ("tiny", "1"), ("tiny", "1-5"), ("other", "1-5"):
        client.submit(["true"], name=name, array=array)
    runner = simulate(slots=1).claim()
    assert runner.commit("succeeded", task_duration=500, claim_next=True).ordinals == [0, 1, 2, 3, 4]
    assert runner.commit(*["succeeded"] * 5, task_duration=500, claim_next=True).ordinals == [0]


def test_batch_size_follows_requested_window(client, simulate):
    client.submit(["true"], array="1-1000")
    runner = simulate(slots=1).claim()
    assert (
        len(runner.commit("succeeded", task_duration=2000, batch_window=25_000, claim_next=True).ordinals)
        == 13
    )
    assert (
        len(runner.commit("succeeded", task_duration=2000, batch_window=100_000, claim_next=True).ordinals)
        == 50
    )
    assert [compute_batch_window(trip) for trip in (0, 0.003, 0.01, 5)] == [0.025, 0.025, 0.08, 0.1]


def test_slow_task_disables_batching_and_fast_tasks_restore_it(client, simulate):
    client.submit(["true"], array="1-1000")
    runner = simulate(slots=1).claim()
    durations = [1000, 1_000_000, 1000, 1000, 1000, 1000]
    sizes = [
        len(runner.commit("succeeded", task_duration=task_duration, claim_next=True).ordinals)
        for task_duration in durations
    ]
    assert sizes == [25, 1, 1, 5, 11, 17]


def test_alter_recalls_batched_tasks(client, simulate):
    job, node = client.submit(["true"], array="1-1000"), simulate()
    single, batched = node.claim_all()
    assert len(batched.commit("succeeded", task_duration=2000, claim_next=True).ordinals) > 1
    with ThreadPoolExecutor() as pool:
        altering = pool.submit(job.alter, exclude="n1")
        wait_until(lambda: node.send_heartbeat().recalled or altering.done(), "a recall")
        recalled, returned = list(node.send_heartbeat().recalled), altering.done()
        assert batched.renew() == single.renew() == "continue"
    assert (len(recalled), returned) == (1, False)
    assert altering.result().tasks == job.status().counts["queued"] == 997


def test_begin_can_be_altered_both_ways(client, simulate):
    node, job = simulate(), client.submit(["true"])
    job.alter(begin="+1h")
    assert (job.status().state, node.claim()) == ("waiting", None)
    job.alter(begin="now")
    assert wait_until(lambda: node.send_heartbeat() and node.claim()).claim.job == job.id


def test_benchmark_claimants_match_script_contract(client, server):
    with closing(Claimants(server.url, 3)) as claimants:
        job = client.submit(["true"], array="1-20")
        claimants.run_calls(12)
    assert job.status().counts == {"queued": 8, "running": 3, "succeeded": 9}
