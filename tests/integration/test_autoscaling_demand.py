"""The number of nodes that queued tasks could use, as the placement rules determine it."""

import math
import random

import pytest

from farm.model.node import NodeOptions
from farm.model.pools import PoolOptions
from farm.protocol.pools import AddPool
from farm.store import pools

NODE = NodeOptions(
    home="", slots=4, mem=8 * 2**30, gpus=["0", "1"], groups=["fast"], resources={"licence": 3}
)


@pytest.fixture
def compute_demand(client):
    client.transport.send(AddPool(PoolOptions("batch", "slurm", 1000, NODE, time=3600)))
    connection = client.transport.connection
    template = pools.build_node_template(pools.read_pools(connection)[0])

    def compute(pending=()):
        reply = pools.compute_demand(
            connection, [{"template": template, "pending": list(pending), "max_new": 1000}]
        )
        return reply["new_counts"][0], sorted(reply["surplus"])

    return compute


def test_demand_follows_each_placement_rule(client, compute_demand):
    for options, expected in [
        ({}, 3),
        ({"cpus": 3}, 12),
        ({"mem": "3G"}, 6),
        ({"gpus": 1}, 6),
        ({"gpus": 0.5}, 3),
        ({"resource": {"licence": 1}}, 4),
        ({"exclusive": True}, 12),
        ({"per_node": 2}, 6),
        ({"max_running": 5}, 2),
        ({"group": "fast", "time": "30m"}, 3),
        ({"hold": True}, 0),
        ({"begin": "+1h"}, 0),
    ]:
        job = client.submit(["true"], array="1-12", **options)
        assert compute_demand() == (expected, []), options
        job.cancel()


def test_tasks_that_never_fit_start_nothing_and_why_names_the_cause(client, compute_demand):
    for options, expected in [
        ({"cpus": 5}, "have only 4 CPUs"),
        ({"mem": "9G"}, "have only 8"),
        ({"gpus": 3}, "have only 2 GPUs"),
        ({"group": "slow"}, "not in group slow"),
        ({"node": "n7"}, "not listed in --node"),
        ({"time": "58m"}, "--time of at most"),
    ]:
        job = client.submit(["true"], **options)
        assert compute_demand() == (0, []), options
        assert any("pool batch starts no node" in line and expected in line for line in job.why()), job.why()


def test_free_slots_and_pending_nodes_count_as_supply(client, simulate, compute_demand):
    client.submit(["true"], array="1-10")
    assert compute_demand(["a"]) == (2, [])
    simulate("n1", 3)
    assert compute_demand(["a", "b", "c"]) == (0, ["c"])
    assert compute_demand(["n1"]) == (2, [])
    client.drain("n1")
    assert compute_demand() == (3, [])


def test_jobs_share_nodes_and_the_limits_of_their_owner(client, compute_demand):
    generator = random.Random(1)
    counts = [generator.randint(1, 9) for _ in range(20)]
    for count in counts:
        client.submit(["true"], array=f"1-{count}", priority=generator.randint(0, 3))
    assert compute_demand() == (math.ceil(sum(counts) / 4), [])
    client.set_config("quotas.*.cpus", 9)
    assert compute_demand() == (3, [])
