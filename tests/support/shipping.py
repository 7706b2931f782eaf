"""A head, and nodes whose disks the test's client cannot read."""

import os
import shutil
from collections import defaultdict
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from farm.endpoint.head import call_head
from farm.store.head import read_head_address
from tests.support.cluster import FARM
from tests.support.farm_server import run_farm_server
from tests.support.waiting import wait_until


@contextmanager
def run_head(client, **options):
    """Run a server with a blob store in FARM_HOME, and yield its process once its address is published."""
    connection = client.transport.connection
    previous = read_head_address(connection)
    options = {"blob_directory": f"{os.environ['FARM_HOME']}/blobs"} | options
    with run_farm_server(client.url, **options) as process:
        wait_until(lambda: read_head_address(connection) != previous, "the head's address")
        yield process


def list_node_logs(cluster, name):
    return list((cluster.directory / "nodes/nodes" / name).glob("logs/*/*/*.log"))


def delete_node_disk(cluster, name):
    shutil.rmtree(cluster.directory / "nodes/nodes" / name)


def append_log(channel, job, runner, offset, data):
    """Send one chunk as a node does, and return the size of the head's copy."""
    request = {"operation": "append_logs", "chunks": [(job, runner, offset, len(data))]}
    return call_head(channel, request, zstd.compress(data))[0]["sizes"][0]


def run_transient_nodes(cluster, node_count, concurrency, random):
    """Let `node_count` nodes run one job's tasks and exit, delete their disks, and verify all output."""
    client, names = cluster.client, [f"n{number}" for number in range(node_count)]
    sizes = [random.choice([1, 1000, 70_000, 3_000_000]) + index for index in range(3 * node_count)]
    data = random.randbytes(max(sizes) + len(sizes))
    (cluster.directory / "data").write_bytes(data)
    # A node's third task stops it, so every node runs exactly three.
    line = (
        "tail -c +{index} data | head -c {size}; echo $FARM_NODE >&2; echo >> count-$FARM_NODE; "
        f'[ "$(wc -l < count-$FARM_NODE)" -lt 3 ] || {FARM} node stop $FARM_NODE --no-wait 2> /dev/null'
    )
    job = client.submit(shell=line, grid={"size": sizes})

    def run_node(name):
        assert cluster.spawn_node(name, 1).wait(100) == 0, cluster.read_node_log(name)
        assert not list_node_logs(cluster, name)
        delete_node_disk(cluster, name)

    with run_head(client, listen="127.0.0.1"):
        with ThreadPoolExecutor(concurrency) as threads:
            list(threads.map(run_node, names))
        assert job.wait().succeeded
        actual = defaultdict(bytearray)
        for output in job.output(("stdout", "stderr")):
            actual[output.task.ordinal, output.stream] += output.data
    tasks = list(job.tasks())
    assert {task.attempts[-1].node for task in tasks} == set(names)
    for task, size in zip(tasks, sizes, strict=True):
        assert actual[task.ordinal, "stdout"] == data[task.ordinal : task.ordinal + size]
        assert actual[task.ordinal, "stderr"] == f"{task.attempts[-1].node}\n".encode()
    return sum(sizes)
