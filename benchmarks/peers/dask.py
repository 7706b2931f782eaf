"""Dask's distributed scheduler on loopback, with one single-threaded worker process per slot."""

import contextlib
import logging
import subprocess
from collections.abc import Iterator

from distributed import Client, LocalCluster

from benchmarks.bench import Bench, Stopwatch, require


@contextlib.contextmanager
def start_dask(bench: Bench, slots: int) -> Iterator[Client]:
    """Start a cluster, wait for its workers and yield a client."""
    # `silence_logs` misses the root logger's handler, which HyperQueue's client may have installed.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    with (
        LocalCluster(
            n_workers=slots,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=str(bench.directory),
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        client.wait_for_workers(slots)
        yield client


def time_tasks(client: Client, program: str, count: int) -> float:
    """Return the seconds that the cluster takes to run `program` `count` times."""
    with Stopwatch() as stopwatch:
        codes = client.gather(client.map(subprocess.call, [program] * count, pure=False))
    require(codes == [0] * count, "Dask's tasks succeed")
    return stopwatch.seconds
