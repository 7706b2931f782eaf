"""Random jobs on random nodes. A node claims only after a dispatch message or a commit."""

import json
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

import farm
from farm.endpoint.address import CELERY_PREFIX
from farm.store.claims import DispatchMessage
from tests.support.simulation import SimulatedNode

NAMES = ["a", "b", "c"]
LICENCES = 2
node_shapes = st.fixed_dictionaries(
    {
        "slots": st.integers(1, 5),
        "mem": st.integers(2, 6).map(lambda size: size << 30),
        "gpus": st.integers(0, 2).map(lambda count: [str(number) for number in range(count)]),
        "groups": st.lists(st.sampled_from(["red", "blue"]), unique=True),
    }
)
job_shapes = st.fixed_dictionaries(
    {"array": st.integers(1, 6).map(lambda count: f"1-{count}")},
    optional={
        "cpus": st.integers(1, 4),
        "mem": st.integers(1, 3).map(lambda size: f"{size}G"),
        "gpus": st.integers(1, 2),
        "group": st.sampled_from(["red", "blue", "red|blue"]),
        "node": st.lists(st.sampled_from(NAMES), min_size=1, unique=True),
        "per_node": st.just({"io": 1}),
        "resource": st.just({"licence": 1}),
        "priority": st.integers(-1, 1),
        "max_running": st.integers(1, 3),
        "exclusive": st.booleans(),
        "spread": st.booleans(),
    },
)


class Simulation:
    def __init__(self, server, client, shapes):
        self.redis, self.client = server.redis, client
        self.nodes = {
            name: SimulatedNode(client.url, name, **shape) for name, shape in zip(NAMES, shapes, strict=True)
        }
        self.jobs, self.runners = {}, []

    def deliver_dispatch_messages(self):
        for _ in range(500):
            delivered = False
            for node in self.nodes.values():
                for queue in (
                    f"node.{node.name}",
                    "group.all",
                    *(f"group.{name}" for name in node.member.groups),
                ):
                    if message := self.redis.rpop(CELERY_PREFIX + queue):
                        runner, delivered = (
                            node.claim(DispatchMessage(*json.loads(json.loads(message)["body"])[0])),
                            True,
                        )
                        self.runners += [runner] if runner else []
            if not delivered:
                return
        raise AssertionError("dispatch messages are forwarded indefinitely")

    def dispatch_until_idle(self):
        for _ in range(2):
            self.deliver_dispatch_messages()
            for node in self.nodes.values():
                node.send_heartbeat()
        self.deliver_dispatch_messages()

    def finish_task(self, number):
        runner = self.runners[number % len(self.runners)]
        if not runner.commit("succeeded", claim_next=True):
            self.runners.remove(runner)

    def get_demand(self, shape, node):
        """Return a task's resources, computed independently of the store."""
        return Counter(
            cpus=node.member.slots if shape.get("exclusive") else shape.get("cpus", 1),
            mem=int(shape.get("mem", "0G")[:-1]) << 30,
            gpus=max(shape.get("gpus", 0), len(node.member.gpus) if shape.get("exclusive") else 0),
            io="per_node" in shape,
            licence="resource" in shape,
        )

    def fits(self, shape, node, others):
        member = node.member
        placed = node.name in shape.get("node", NAMES) and shape.get("cpus", 1) <= member.slots
        placed &= "group" not in shape or not set(shape["group"].split("|")).isdisjoint(member.groups)
        uses = [(each.node, self.get_demand(self.jobs[each.claim.job], each.node)) for each in others]
        here = sum((get_demand for where, get_demand in uses if where is node), self.get_demand(shape, node))
        licences = sum(get_demand["licence"] for _, get_demand in uses) + ("resource" in shape)
        has = Counter(cpus=member.slots, mem=member.mem, gpus=len(member.gpus), io=1, licence=LICENCES)
        return placed and here <= has and licences <= LICENCES

    def check(self):
        running = Counter(each.claim.job for each in self.runners)
        for each in self.runners:
            others = [other for other in self.runners if other is not each]
            assert self.fits(self.jobs[each.claim.job], each.node, others), "over-committed or misplaced"
        listed = {node.name: node for node in self.client.nodes()}
        assert Counter(held.job for node in listed.values() for held in node.running) == running
        for status in self.client.select().jobs():
            shape = self.jobs[status.job]
            assert status.counts.get("running", 0) == running[status.job] <= shape.get("max_running", 99)
            if "queued" in status.counts and running[status.job] < shape.get("max_running", 99):
                for node in self.nodes.values():
                    idle = self.fits(shape, node, self.runners) and not listed[node.name].reserved_for
                    assert not idle, f"{node.name} is idle while job {status.job} could run there"


@settings(max_examples=60)
@given(st.tuples(*[node_shapes] * 3), st.lists(job_shapes | st.integers(0, 20), min_size=5, max_size=25))
def test_no_node_is_over_committed_and_no_slot_idles(server, shapes, actions):
    server.redis.flushall()
    with farm.Client(server.url) as client:
        client.set_config("resources.licence", LICENCES)
        simulation = Simulation(server, client, shapes)
        for action in actions:
            if isinstance(action, dict):
                simulation.jobs[client.submit(["true"], **action).id] = action
            elif simulation.runners:
                simulation.finish_task(action)
            simulation.dispatch_until_idle()
            simulation.check()
        while simulation.runners:
            simulation.finish_task(0)
            simulation.dispatch_until_idle()
        for status in client.select().jobs():
            possible = any(
                simulation.fits(simulation.jobs[status.job], node, []) for node in simulation.nodes.values()
            )
            assert status.state == ("succeeded" if possible else "queued")
        assert client.check() == []
        for node in simulation.nodes.values():
            node.connection.close()
