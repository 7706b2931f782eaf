"""The node's Celery worker, which consumes the queues of the node and of its groups.

Each dispatch message is a Celery task that lasts until the runner that received it has no more claims.
"""

import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from typing import Any

from celery import bootsteps
from celery.worker import WorkController
from celery.worker.state import reserved_requests
from celery.worker.strategy import default as default_strategy
from kombu.transport.redis import Channel, Transport
from redis.exceptions import OutOfMemoryError

from farm.endpoint.address import DISPATCH_TASK, StoreAddress
from farm.endpoint.broker import create_celery_app
from farm.store.packing import pack
from workers import remote_control
from workers.node import Node

_SYNC_SECONDS = 0.5
# Threads beyond the slot count let a full node run release hooks and forward dispatch messages.
_SPARE_THREADS = 4
# A task that lends its slot keeps its thread. The pool creates threads only when it needs them.
_MAX_NESTING_DEPTH = 100


class _Channel(Channel):
    """A kombu channel that can start consuming while Redis is out of memory and rejects writes and MULTI.

    This class contains all of the node's uses of kombu's private methods.
    """

    _subscribe_at = 0.0

    def _size(self, queue: str) -> int:
        with self.conn_or_acquire() as client:
            return int(client.llen(queue))

    def _queue_bind(self, *binding: str) -> None:
        # Bindings are never read: dispatch messages are pushed to their queue, and broadcasts use pub/sub.
        with suppress(OutOfMemoryError):
            super()._queue_bind(*binding)  # type: ignore[no-untyped-call]

    def maybe_refresh_binding_expiry(self) -> None:
        with suppress(OutOfMemoryError):
            super().maybe_refresh_binding_expiry()  # type: ignore[no-untyped-call]

    def _receive_one(self, client: Any) -> Any:
        try:
            return super()._receive_one(client)  # type: ignore[no-untyped-call]
        except OutOfMemoryError:
            # Redis 8.8 also rejects SUBSCRIBE when it is out of memory. Only broadcasts need it, so retry
            # later.
            self._in_listen, self._subscribe_at = False, time.monotonic() + _SYNC_SECONDS
            return None

    def _subscribe(self) -> None:
        if time.monotonic() >= self._subscribe_at:
            super()._subscribe()  # type: ignore[no-untyped-call]


def _create_queue_sync_step(node: Node) -> type:
    class QueueSyncStep(bootsteps.StartStopStep):  # type: ignore[misc]
        """Keep the consumed queues in step with the node's groups, and update `consumer_seen_at`."""

        requires = ("celery.worker.consumer.tasks:Tasks",)
        queues = node.read_queues()
        timer: Any = None

        def sync_queues(self, consumer: Any) -> None:
            queues = node.read_queues()
            for queue in set(queues) - set(self.queues):
                consumer.add_task_queue(queue)
            for queue in set(self.queues) - set(queues):
                consumer.cancel_task_queue(queue)
            self.queues = queues
            node.shared_state.consumer_seen_at = (
                time.monotonic() if consumer.task_consumer.consuming_from(queues[0]) else 0
            )

        def register_with_event_loop(self, consumer: Any, hub: Any) -> None:
            # A broker error drops the hub's timers, and this is called again on each new connection.
            self.stop(consumer)
            self.timer = hub.call_repeatedly(_SYNC_SECONDS, self.sync_queues, consumer)
            hub.call_soon(self.sync_queues, consumer)

        def stop(self, consumer: Any) -> None:
            node.shared_state.consumer_seen_at = 0
            if self.timer:
                self.timer.cancel()

    return QueueSyncStep


def _add_dispatch_message_task(app: Any, supervisor: socket.socket, threads: int) -> None:
    def forward_message(queue: str, step: str, hops: int) -> FileIO:
        """Send a dispatch message to the supervisor. Return a pipe that the runner closes when it is done."""
        dispatch_message = pack((str(queue), str(step), int(hops)))
        reader, writer = os.pipe()
        try:
            socket.send_fds(supervisor, [dispatch_message], [writer])
        finally:
            os.close(writer)
        return FileIO(reader)

    def strategy(task: Any, app: Any, consumer: Any, **_: object) -> Callable[..., None]:
        """Return a Celery strategy that forwards a message before Celery's bookkeeping, to reduce latency.

        It does so only while a pool thread is free for the message.
        """
        default_handler = default_strategy(task, app, consumer)

        def receive(message: Any, *arguments: object) -> None:
            message.headers["done"] = None
            if len(reserved_requests) < threads:
                # A malformed message raises the same error again in the task, where Celery logs it.
                with suppress(LookupError, TypeError, ValueError, OverflowError, OSError):
                    message.headers["done"] = forward_message(*message.payload[0])
            default_handler(message, *arguments)

        return receive

    def dispatch_message(task: Any, queue: str, step: str, hops: int) -> None:
        with task.request.done or forward_message(queue, step, hops) as done:
            done.read(1)

    app.task(name=DISPATCH_TASK, bind=True, send_events=False, Strategy=staticmethod(strategy))(
        dispatch_message
    )


def main(node: Node, supervisor: socket.socket) -> int:
    """Run the Celery worker and return its exit status. The supervisor restarts it after any exit."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    logging.getLogger("celery.worker.consumer.consumer").setLevel(logging.ERROR)
    Transport.Channel = _Channel
    app = create_celery_app(StoreAddress.parse(node.url))
    app.steps["consumer"].add(_create_queue_sync_step(node))
    remote_control.install_handlers(node.url)
    threads = node.registration.slots * _MAX_NESTING_DEPTH + _SPARE_THREADS
    _add_dispatch_message_task(app, supervisor, threads)
    app.finalize()
    worker = WorkController(
        app=app,
        hostname=f"farm@{node.registration.name}",
        queues=node.read_queues(),
        pool_cls="threads",
        concurrency=threads,
        without_mingle=True,
        without_gossip=True,
    )
    worker.start()
    return int(worker.exitcode or 0)
