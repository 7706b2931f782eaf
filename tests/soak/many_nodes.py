"""Script durations for listings, signals, holds and cancels on 200 simulated nodes with 64 tasks each"""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.soak._script_timer import ScriptTimer
from tests.support.simulation import SimulatedNode
from tests.support.waiting import wait_until

RUNS = 1
NODES, SLOTS = 200, 64


def run(cluster, runs, random):
    client, stop = cluster.client, threading.Event()
    nodes = [SimulatedNode(cluster.url, f"n{number}", SLOTS) for number in range(NODES)]
    measure = ScriptTimer(cluster.server.redis, nodes[0].connection)

    def send_heartbeats():
        while not stop.wait(1):
            for node in nodes:
                node.send_heartbeat()

    with ThreadPoolExecutor() as threads:
        heartbeats = threads.submit(send_heartbeats)

        def run_operation(runners, operation, *arguments):
            """Call `operation`, and respond to its recalls as runners do. Return its result."""
            future = threads.submit(operation, *arguments)
            wait_until(lambda: future.done() or cluster.server.redis.keys("farm:operation:*:claims"))
            while not future.done():
                recalled = {name for node in nodes for name in node.send_heartbeat().recalled}
                for runner in runners:
                    if runner.claimant.runner in recalled and runner.renew() == "cancelled":
                        runner.commit("cancelled")
            return future.result()

        try:
            for _ in range(runs):
                job = client.submit(["true"], array="1-1000000")
                with measure("fill every slot"):
                    runners = [runner for node in nodes for runner in node.claim_all()]
                assert len(runners) == NODES * SLOTS
                with measure("nodes"):
                    assert sum(len(node.running) for node in client.nodes()) == len(runners)
                with measure("status and why"):
                    assert job.status().counts["running"] == len(runners)
                    assert job.why()
                with measure("one running task"):
                    assert next(client.select(f"{job.id}.77").tasks()).node == "n1"
                with measure("all running tasks"):
                    assert sum(1 for _ in job.filter(state="running").tasks()) == len(runners)
                with measure("signal all tasks"):
                    assert run_operation(runners, job.signal, signal.SIGUSR1).tasks == len(runners)
                with measure("cancel one"):
                    assert run_operation(runners, client.select(f"{job.id}.77").cancel).tasks == 1
                with measure("hold"):
                    run_operation(runners, job.hold)
                with measure("cancel"):
                    run_operation(runners, job.cancel)
                assert job.status().counts == {"cancelled": 1_000_000}
        finally:
            stop.set()
            heartbeats.result()
    for node in nodes:
        node.connection.close()
    assert not measure.slow_labels
