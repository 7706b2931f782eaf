"""The store's rules for lending a waiting task's slot, on simulated nodes."""

import random

import pytest

from farm.store.packing import pack, unpack


def report_nesting(runner, *jobs, waiting=True):
    request = {"node": runner.node.name, "runner": runner.claimant.runner, "waiting": waiting}
    runner.node.connection.call_script("report_nesting", request | {"children": [job.id for job in jobs]})


def renew_claim(runner, *, idle):
    runner.claimant.renew_lease(runner.claim.serial, runner.claim.ordinals[0], idle=idle)


def wait_for_jobs(runner, *jobs):
    report_nesting(runner, *jobs)
    renew_claim(runner, idle=True)


def claim_job_ids(node):
    return [runner.claim.job for runner in node.claim_all()]


@pytest.fixture
def node(simulate):
    return simulate(slots=1)


@pytest.fixture
def parent(client, node):
    """The runner of the first task of an array, which fills the node."""
    client.submit(["parent"], array="1-5")
    return node.claim()


def test_only_a_child_borrows_and_only_as_much_as_is_lent(client, node, parent):
    client.submit(["unrelated"], priority=10)
    child = client.submit(["child"], array="1-3")
    wait_for_jobs(parent, child)
    assert claim_job_ids(node) == [child.id]
    assert client.nodes()[0].used_slots == 1


@pytest.mark.parametrize(("waiting", "idle"), [(False, True), (True, False)])
def test_task_lends_nothing_unless_it_waits_and_is_idle(client, node, parent, waiting, idle):
    report_nesting(parent, client.submit(["child"]), waiting=waiting)
    renew_claim(parent, idle=idle)
    assert not node.claim()


def test_loan_ends_when_the_waiter_stops_reporting(client, server, node, parent):
    wait_for_jobs(parent, client.submit(["child"]))
    key, field = f"farm:claims:{node.name}", parent.claimant.runner
    claim = unpack(server.redis.hget(key, field))
    server.redis.hset(key, field, pack(claim | {"wait_expires_at": claim["wait_expires_at"] - 5000}))
    renew_claim(parent, idle=True)
    assert not node.claim()


def test_borrower_keeps_the_slot_when_its_lender_ends(client, server, node, parent):
    wait_for_jobs(parent, client.submit(["child"]))
    borrower = node.claim()
    assert not parent.commit("exit", claim_next=True)
    assert borrower.commit("succeeded", claim_next=True)
    assert server.redis.keys("farm:children:*") == []


def test_waiting_borrower_does_not_start_its_siblings(client, node, parent):
    wait_for_jobs(parent, client.submit(["child"], array="1-3"))
    wait_for_jobs(node.claim(), grandchild := client.submit(["grandchild"], hold=True))
    assert not node.claim()
    grandchild.release()
    assert claim_job_ids(node) == [grandchild.id]


def test_unrelated_job_keeps_its_share_of_the_other_slots(client, simulate):
    node = simulate(slots=2)
    client.submit(["parent"])
    parent = node.claim()
    unrelated = client.submit(["unrelated"], array="1-3", priority=10)
    other = node.claim()
    wait_for_jobs(parent, child := client.submit(["child"], array="1-3"))
    assert claim_job_ids(node) == [child.id]
    assert other.commit("succeeded", claim_next=True).job == unrelated.id


def test_lenders_pool_their_cpus_despite_a_reservation(client, simulate):
    node = simulate(slots=2)
    client.submit(["parent"], array="1-2")
    parents = node.claim_all()
    client.submit(["wide"], cpus=2, priority=10)
    for parent in parents:
        wait_for_jobs(parent, client.submit(["child"], cpus=2))
    assert node.run_all() == [(3, 0)]
    parents[0].commit("succeeded")
    assert node.run_all() == [(4, 0)]


@pytest.mark.parametrize("child_node", ["a", "b"])
def test_lender_does_not_count_towards_its_owners_limit(client, simulate, child_node):
    client.set_config(f"owners.{client.owner}", 1)
    nodes = {name: simulate(name, slots=4) for name in "ab"}
    client.submit(["parent"], array="1-2")
    wait_for_jobs(nodes["a"].claim(), child := client.submit(["child"], array="1-3", node=child_node))
    assert claim_job_ids(nodes[child_node]) == [child.id]


def test_children_that_need_each_others_nodes_run(client, simulate):
    first, second = simulate("a", slots=1), simulate("b", slots=1)
    client.submit(["parent"], array="1-2")
    parents = first.claim(), second.claim()
    children = client.submit(["child"], node="b"), client.submit(["child"], node="a")
    for parent, child in zip(parents, children, strict=True):
        wait_for_jobs(parent, child)
    assert (claim_job_ids(second), claim_job_ids(first)) == ([children[0].id], [children[1].id])


def test_memory_and_gpus_are_not_lent(client, simulate):
    node = simulate(slots=1, mem=2**30, gpus=["0"])
    client.submit(["parent"], mem="1G", gpus=1)
    wait_for_jobs(node.claim(), client.submit(["child"], mem="1M"), client.submit(["child"], gpus=1))
    assert not node.claim()


@pytest.mark.parametrize("seed", range(5))
def test_random_nesting_ends_within_capacity(client, simulate, seed):
    generator, node = random.Random(seed), simulate(slots=3)
    root = client.submit(["level"], array="1-4")
    depths, children, running = {root.id: 0}, {}, []
    while not root.status().final:
        node.send_heartbeat()
        active_cpus = sum(each.claim.cpus for each in running if each not in children)
        for runner in node.claim_all():
            running.append(runner)
            active_cpus += runner.claim.cpus
        assert active_cpus <= 3 and client.check() == []
        runnable = [each for each in running if each not in children or children[each].status().final]
        assert runnable, "every task waits, and no child can start"
        runner = generator.choice(runnable)
        depth = depths[runner.claim.job]
        if runner not in children and depth < 3 and generator.random() < 0.6:
            child = client.submit(["level"], array="1-2", cpus=generator.randint(1, 3))
            children[runner], depths[child.id] = child, depth + 1
            wait_for_jobs(runner, child)
        else:
            running.remove(runner)
            runner.commit("succeeded")
