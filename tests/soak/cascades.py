"""Fan-out, fan-in, skips, retries and partial changes of a million tasks, without a slow script"""

from tests.soak._script_timer import ScriptTimer
from tests.support.simulation import SimulatedNode

RUNS = 1
TOTAL = 1_000_000


def run(cluster, runs, random):
    client, node = cluster.client, SimulatedNode(cluster.url)
    measure = ScriptTimer(cluster.server.redis, node.connection)

    def run_tasks(outcome="succeeded", claims=float("inf")):
        node.send_heartbeat()
        runner = node.claim()
        while runner.claim:
            claims -= 1
            if runner.serial % 20 == 0:
                node.send_heartbeat()
            runner.commit(*[outcome] * len(runner.claim.ordinals), claim_next=claims > 0, task_duration=1)

    for _ in range(runs):
        one = {"command": ["true"], "grid": {"part": ["only"]}}
        wide = one | {"array": f"1-{TOTAL}"}
        steps = {
            "source": one,
            "wide": wide | {"after_each": "source"},
            "twin": wide | {"after_each": "wide"},
        }
        job = client.submit_steps(
            steps | {"sink": one | {"after_each": "wide"}, "end": one | {"after": "twin"}}
        )
        with measure("a failure skips two million"):
            run_tasks("exit")
        assert job.status().counts == {"failed": 1, "skipped": 2 * TOTAL + 2}
        with measure("a retry resets the skipped tasks"):
            job.retry()
        with measure("fan-out"):
            run_tasks(claims=1)
        assert job.status().counts["queued"] == TOTAL
        with measure("cancel all but the ends of a paired step"):
            client.select(f"{job.id}:twin.2-{TOTAL - 1}").cancel()
        with measure("fan-in"):
            run_tasks()
        assert job.status().counts == {"succeeded": TOTAL + 4, "cancelled": TOTAL - 2, "skipped": 1}
        with measure("retry a million succeeded tasks"):
            client.select(f"{job.id}:wide", state="succeeded").retry()
        with measure("hold every other one"):
            client.select(f"{job.id}:wide.1-{TOTAL}:2").hold()
        with measure("cancel one in twenty"):
            client.select(f"{job.id}:wide.1-{TOTAL}:20").cancel()
        job.cancel()
        plain = client.submit(["true"], array=f"1-{TOTAL}")
        with measure("cancel all but the ends, and claim those"):
            client.select(f"{plain.id}.2-{TOTAL - 1}").cancel()
            run_tasks()
        with measure("purge"):
            client.purge(job.id, plain.id)
    node.connection.close()
    assert not measure.slow_labels
