"""Python calls on plain Celery: one message and one result per call, in Redis without persistence."""

import builtins
import contextlib
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from celery import Celery

from benchmarks.bench import Bench
from benchmarks.peers.celery import start_worker


def _create_app(socket: str) -> Celery:
    app = Celery(broker=f"redis+socket://{socket}", backend=f"redis+socket://{socket}")
    app.conf.update(task_serializer="msgpack", accept_content=["msgpack", "json"])

    def call_builtin(name: str, argument: object) -> object:
        return getattr(builtins, name)(argument)

    app.task(call_builtin, name="call")
    return app


@contextlib.contextmanager
def start_celery(bench: Bench, slots: int) -> Iterator[Callable[[Any, Sequence[Any]], list[Any]]]:
    """Yield a function that maps a built-in function over arguments."""
    with start_worker(bench, __name__, slots) as socket, _create_app(socket) as app:

        def map_function(function: Any, arguments: Sequence[Any]) -> list[Any]:
            async_results = [app.send_task("call", [function.__name__, argument]) for argument in arguments]
            return [result.get(timeout=120) for result in async_results]

        yield map_function
        # Results unsubscribe when they are collected, and need their server for that.
        gc.collect()


if __name__ == "__main__":
    _create_app(sys.argv[1]).worker_main(["worker", f"--concurrency={sys.argv[2]}"])
