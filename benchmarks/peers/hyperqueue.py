"""HyperQueue from its official wheel: a LocalCluster in a subprocess, with task output off."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

from hyperqueue import Client, Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

from benchmarks import isolation
from benchmarks.bench import TRUE_PROGRAM, Bench, Stopwatch, require

_POLL_SECONDS = 0.01


class _UnfinishedError(Exception):
    pass


def _raise_unless_completed(jobs: dict[int, dict[str, int]]) -> None:
    if not all(job["completed"] for job in jobs.values()):
        raise _UnfinishedError


class HyperQueue:
    """A client of a running cluster."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def submit_job(self, command: Sequence[str], count: int, chained: bool = False) -> Any:
        """Submit one job of `count` tasks, each after the one before if `chained`."""
        job = Job()
        dependencies: list[Any] = []
        for _ in range(count):
            task = job.program(list(command), stdout=None, stderr=None, deps=dependencies)
            dependencies = [task] if chained else []
        return self._client.submit(job)

    def wait_for_jobs(self, jobs: Sequence[Any]) -> None:
        """Wait until every task has succeeded."""
        # HyperQueue polls once per second, which would inflate its measured time. The callback raises
        # before each sleep, so that this loop can poll at a shorter interval.
        ids = [job.id for job in jobs]
        while True:
            try:
                failed = self._client.connection.wait_for_jobs(ids, _raise_unless_completed)
                return require(not failed, "HyperQueue's tasks succeed")
            except _UnfinishedError:
                time.sleep(_POLL_SECONDS)

    def time_jobs(self, command: Sequence[str], count: int, jobs: int = 1, chained: bool = False) -> float:
        """Return the seconds from the first submission to the end of the last task."""
        with Stopwatch() as stopwatch:
            self.wait_for_jobs([self.submit_job(command, count, chained) for _ in range(jobs)])
        return stopwatch.seconds


@contextlib.contextmanager
def start_hyperqueue(bench: Bench, slots: int) -> Iterator[HyperQueue]:
    """Start a cluster with one worker of `slots` slots, or only the server if `slots` is 0."""
    require(isolation.has_only_loopback(), "`unshare --net` works here, as HyperQueue is run only inside it")
    directory = tempfile.mkdtemp(prefix="hq-", dir=bench.directory)
    command = [sys.executable, "-P", "-m", __name__, directory, str(slots)]
    with subprocess.Popen(command, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cluster:
        try:
            require(cluster.stdout and cluster.stdout.readline(), "HyperQueue starts")
            peer = HyperQueue(Client(directory))
            if slots:
                peer.time_jobs([TRUE_PROGRAM], slots)  # The worker has joined once this is done.
            yield peer
        finally:
            cluster.kill()


if __name__ == "__main__":
    cores = int(sys.argv[2])
    with LocalCluster(sys.argv[1], WorkerConfig(cores) if cores else None):
        print("ready", flush=True)
        sys.stdin.read()
