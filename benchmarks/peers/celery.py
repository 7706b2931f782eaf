"""Plain Celery: one message per task, a default prefork worker, and Redis without persistence."""

import contextlib
import functools
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import redis
from celery import Celery

from benchmarks.bench import Bench, Stopwatch, require
from farm.embedded.redis_binary import find_server
from farm.embedded.settings import get_socket_path

_TIMEOUT_SECONDS = 60


@functools.cache
def _get_redis(socket: str) -> redis.Redis:
    return redis.Redis(unix_socket_path=socket)


def _create_app(socket: str) -> Celery:
    app = Celery(broker=f"redis+socket://{socket}")

    def run_program(program: str) -> None:
        # Cheaper than a result backend, and sufficient to detect completion.
        subprocess.run([program], check=True)
        _get_redis(socket).incr("succeeded")

    app.task(run_program, name="run", ignore_result=True)
    return app


@contextlib.contextmanager
def start_worker(bench: Bench, module: str, slots: int) -> Iterator[str]:
    """Start Redis and the worker that `module` defines, and yield the socket path."""
    socket = get_socket_path(bench.directory, "celery.sock")
    server = [find_server(), "--port", "0", "--unixsocket", socket, "--save", ""]
    worker = [sys.executable, "-P", "-m", module, socket, str(slots)]
    with _start_process(server, bench.directory), _start_process(worker, bench.directory):
        yield socket


def time_tasks(bench: Bench, program: str, count: int, slots: int) -> float:
    """Return the seconds that a warmed-up worker takes to run `program` `count` times."""
    with start_worker(bench, __name__, slots) as socket, _create_app(socket) as app:
        _run_tasks(app, socket, program, slots)
        with Stopwatch() as stopwatch:
            _run_tasks(app, socket, program, count)
    return stopwatch.seconds


def _run_tasks(app: Celery, socket: str, program: str, count: int) -> None:
    _get_redis(socket).set("succeeded", 0)
    for _ in range(count):
        app.send_task("run", [program])
    deadline = time.monotonic() + _TIMEOUT_SECONDS + count / 10
    while _get_redis(socket).get("succeeded") != str(count).encode():
        require(time.monotonic() < deadline, "Celery's tasks succeed")
        time.sleep(0.01)


@contextlib.contextmanager
def _start_process(command: list[str], directory: Path) -> Iterator[None]:
    devnull = subprocess.DEVNULL
    with subprocess.Popen(command, cwd=directory, stdout=devnull, stderr=devnull) as process:
        try:
            yield
        finally:
            process.terminate()


if __name__ == "__main__":
    _create_app(sys.argv[1]).worker_main(["worker", f"--concurrency={sys.argv[2]}"])
