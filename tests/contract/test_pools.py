"""The contract of `farm.protocol.pools`."""

from dataclasses import replace

import pytest

import farm
from farm.model.node import NodeOptions
from farm.model.pools import PoolOptions
from farm.protocol.pools import AddPool, ListPools, SetPoolMode
from tests.contract.transports import covers

OPTIONS = PoolOptions("batch", "slurm", 3, NodeOptions(home="", slots=4), time=3600)


@covers(AddPool, ListPools, SetPoolMode)
def test_a_pool_is_added_paused_and_removed(transport):
    assert transport.send(ListPools()) == []
    assert transport.send(AddPool(OPTIONS)) is False
    with pytest.raises(farm.RefusedError, match="exists"):
        transport.send(AddPool(replace(OPTIONS, max_nodes=4)))
    with pytest.raises(farm.InputError, match="--min-nodes"):
        transport.send(AddPool(replace(OPTIONS, name="other", min_nodes=4)))
    with pytest.raises(farm.NotFoundError):
        transport.send(SetPoolMode("other", "paused"))
    transport.send(SetPoolMode("batch", "paused"))
    [pool] = transport.send(ListPools())
    assert (pool.name, pool.state, pool.max_nodes, pool.slots, pool.allocations) == (
        "batch",
        "paused",
        3,
        4,
        [],
    )
    transport.send(SetPoolMode("batch", "removing"))
    with pytest.raises(farm.RefusedError, match="being removed"):
        transport.send(SetPoolMode("batch", "active"))
