"""A placement scenario that HPC Pack gets wrong: many small jobs that require one node out of ten."""

import json
import random

from farm import Config
from farm.endpoint.address import CELERY_PREFIX, DISPATCH_TASK

NAMES = [f"calc{number}" for number in range(1, 11)]


def start_ten_nodes(cluster):
    for name in NAMES:
        cluster.spawn_node(name, 2)
    for name in NAMES:
        cluster.wait_for_node(name)


def require_nodes(client, requirement, members):
    document = {"groups": {"only": members}, "templates": {"calc": {"require": requirement}}}
    client.apply_config(Config.from_document(document))


def misroute_job(cluster, job, queue):
    """Push a dispatch message for `job` to `queue`, regardless of the job's requirements."""
    send_dispatch_message(cluster, queue, [[queue, f"{job}:1", 0], {}, {}])


def send_dispatch_message(cluster, queue, body):
    name = f"stray-{random.getrandbits(64)}"
    message = {
        "body": json.dumps(body),
        "content-type": "application/json",
        "content-encoding": "utf-8",
        "headers": {"task": DISPATCH_TASK, "id": name},
        "properties": {"delivery_tag": name, "delivery_info": {"exchange": "", "routing_key": queue}},
    }
    cluster.server.redis.lpush(CELERY_PREFIX + queue, json.dumps(message))


def submit_many(cluster, count, *, misrouted=False):
    """Submit `count` jobs of 5 tasks with the template `calc`, and return their selection."""
    command, ids = ["sh", "-c", cluster.execution_log.make_append_command("$FARM_JOB $FARM_NODE")], []
    for number in range(count):
        ids.append(cluster.client.submit(command, array="1-5", template="calc").id)
        if misrouted:
            misroute_job(cluster, ids[-1], f"node.{NAMES[number % 10]}" if number % 3 else "group.all")
    return cluster.client.select(f"{ids[0]}-{ids[-1]}")


def get_task_nodes(cluster, selection):
    """Return each task's node from the execution log, after asserting that the store agrees."""
    assert selection.wait(600).succeeded
    ids = set(selection.job_ids)
    executions = sorted(
        (int(job), node) for job, node in cluster.execution_log.read_rows() if int(job) in ids
    )
    assert executions == sorted((task.job, task.node) for task in selection.tasks())
    return [node for _, node in executions]
