"""Steps of the store's clock, simulated by moving the stored timestamps in the opposite direction."""

import time
from contextlib import suppress
from dataclasses import replace

import pytest

from farm.errors import RefusedError
from farm.store import nodes
from farm.store.packing import pack, unpack
from tests.support.waiting import wait_until

HOUR = 3600


def step_clock_back(server, seconds):
    def shift_fields(key, field, *names):
        record = unpack(server.redis.hget(key, field))
        server.redis.hset(key, field, pack(record | {name: record[name] + seconds * 1000 for name in names}))

    shift_fields("farm:meta", "state", "last_heartbeat_at", "reachable_since")
    for node_name in server.redis.hkeys("farm:nodes"):
        shift_fields("farm:nodes", node_name, "last_heartbeat_at")
        server.redis.zincrby("farm:node_heartbeats", seconds * 1000, node_name)
        for runner in server.redis.hkeys(b"farm:claims:" + node_name):
            shift_fields(b"farm:claims:" + node_name, runner, "expires_at")


@pytest.fixture(autouse=True)
def short_lease(server, client):
    client.nodes()
    farm_record = unpack(server.redis.hget("farm:meta", "state"))
    server.redis.hset("farm:meta", "state", pack(farm_record | {"lease": 2000}))


def test_backward_step_neither_extends_nor_shortens_a_lease(client, server, simulate):
    job = client.submit(["true"])
    dead_node, live_node = simulate("dead"), simulate("live")
    claimed_at = time.monotonic()
    assert dead_node.claim()
    step_clock_back(server, HOUR)
    step_clock_back(server, HOUR)
    wait_until(lambda: live_node.send_heartbeat() and live_node.run_all(), "the lease to expire")
    assert time.monotonic() - claimed_at >= 2
    assert [(each.node, each.reason) for each in next(job.tasks()).attempts] == [
        ("dead", "lost"),
        ("live", None),
    ]


def test_live_node_keeps_its_claim_and_is_listed_in_wall_time(client, server, simulate):
    client.submit(["true"])
    node = simulate()
    runner = node.claim()
    step_clock_back(server, HOUR)
    node.send_heartbeat()
    (status,) = client.nodes()
    assert status.state == "up" and abs(status.seen_at.timestamp() - time.time()) < 60
    assert runner.renew() == "continue"


def test_only_node_can_be_replaced_after_a_backward_step(client, server, simulate):
    client.submit(["true"])
    node = simulate()
    node.claim()
    step_clock_back(server, HOUR)
    assert client.nodes()[0].state == "silent"

    def join_replacement():
        with suppress(RefusedError):
            return nodes.register_node(node.connection, replace(node.member, instance="replacement"), None)

    wait_until(join_replacement, "the name to be free")
