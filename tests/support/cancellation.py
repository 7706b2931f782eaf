"""Cancellation scenarios, shared by the acceptance tests and the soak tests."""

import time

from tests.support.waiting import wait_until

DEPENDENCIES = ("after_each", "after", "after_any", "after_fail")


def cancel_chained_arrays(cluster, dependency, random, by_command=False):
    """Cancel two chained arrays of 9 tasks by one pattern, and assert that the second never starts.

    The first array's tasks never exit by themselves, so only their cancellation could release the second
    array, as it does in Grid Engine. The cluster must have 3 slots.
    """
    client, log, initial_count = (
        cluster.client,
        cluster.execution_log,
        len(cluster.execution_log.read_lines()),
    )
    name, sigterm_trap = (
        f"pair{random.getrandbits(48)}",
        random.choice(["", "trap 'exit 0' TERM; ", "trap 'exit 1' TERM; "]),
    )
    first = client.submit(
        shell=f"{sigterm_trap}{log.make_append_command()}; sleep 600 & wait",
        array="1-9",
        name=f"{name}-first",
    )
    second = client.submit(
        shell=log.make_append_command(), array="1-9", name=f"{name}-second", **{dependency: first}
    )
    log.wait_for(initial_count + random.randint(0, 3))
    time.sleep(random.choice([0, random.uniform(0, 0.005), random.uniform(0, 0.05)]))
    if by_command:
        cluster.run_cli("cancel", f"{name}-*")
    else:
        client.select(f"{name}-*").cancel()
    lines_at_cancel = log.read_lines()
    assert first.status().state == "cancelled"
    assert second.status().counts == {"cancelled": 9}
    _flush_queue(cluster)
    assert log.read_lines() == lines_at_cancel
    assert {row[0] for row in log.read_rows()[initial_count:]} <= {str(first.id)}
    assert not any(task.attempts for task in second.tasks())


def cancel_while_running(cluster, total, done_count, selector_suffix=""):
    """Run `farm cancel` once `done_count` short tasks have ended. Return the number of tasks that ran."""
    log, initial_count = cluster.execution_log, len(cluster.execution_log.read_lines())
    job = cluster.client.submit(["sh", "-c", log.make_append_command("$FARM_INDEX")], array=f"1-{total}")
    wait_until(lambda: job.progress().done >= done_count, "tasks to end before the cancel", timeout=600)
    cluster.run_cli("cancel", f"{job.id}{selector_suffix}")
    lines_at_cancel = log.read_lines()
    status = job.status()
    assert status.state == "cancelled"
    _flush_queue(cluster)
    assert log.read_lines() == lines_at_cancel
    executed = lines_at_cancel[initial_count:]
    assert len(set(executed)) == len(executed)
    # A task that was killed may or may not have written its line.
    assert (
        0 <= len(executed) - status.counts["succeeded"] <= sum(node.slots for node in cluster.client.nodes())
    )
    return len(executed)


def _flush_queue(cluster):
    """Run a job of the lowest priority. Any task that is still runnable would start before it ends."""
    assert cluster.client.submit(["true"], array="1-3", priority=-1000).wait(60).succeeded
