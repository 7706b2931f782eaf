"""The contract of `farm.protocol.nodes`."""

import pytest

import farm
from farm.protocol.nodes import ListNodes, SetNodeState, StopNode
from tests.contract.transports import covers


@covers(ListNodes)
def test_list_nodes_returns_each_registered_node(transport, simulate):
    assert transport.send(ListNodes()) == []
    simulate("n1", 3)
    [node] = transport.send(ListNodes())
    assert (node.name, node.slots, node.running) == ("n1", 3, ())
    assert node.seen_at.tzinfo is not None


@covers(SetNodeState, StopNode)
def test_a_drain_is_attributed_to_the_principal(api, simulate):
    simulate("n1")
    api.drain("n1")
    assert [(node.state, node.reason) for node in api.nodes()] == [("drained", "drained by alice")]
    api.stop_node("n1", wait=False)
    assert api.nodes()[0].state == "stopping"
    with pytest.raises(farm.NotFoundError):
        api.resume("n2")
