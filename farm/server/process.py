"""A server's life cycle: start its parts, take part in the leader election, and stop on a signal."""

import logging
import os
import select
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from farm.embedded.settings import get_embedded_url, get_server_socket
from farm.errors import UnreachableError
from farm.model.server import ServerOptions
from farm.server.autoscaling.scaling import scale_pools
from farm.server.context import ServerContext
from farm.server.head import serve_blob_store
from farm.server.notifications import deliver_notifications
from farm.server.periodic import PeriodicJob, start_periodic_job
from farm.store import leadership
from farm.store.connection import StoreConnection, disable_retries
from farm.wakeup import create_signal_pipe
lazy from farm.embedded.lifecycle import get_public_url
lazy from farm.server.listener import bind_socket, serve_socket
lazy from farm.server.privileges import switch_to_service_account

log = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.2

PERIODIC_JOBS: list[PeriodicJob] = [
    PeriodicJob("notifications", 1, deliver_notifications),
    PeriodicJob("autoscaling", 1, scale_pools),
]


def run_server(url: str, options: ServerOptions) -> None:
    """Run a server of the farm at `url` until SIGTERM or SIGINT arrives."""
    signals = create_signal_pipe(signal.SIGINT, signal.SIGTERM)
    context = ServerContext(url, options, StoreConnection(url))
    context.connection.open()
    # This reads the embedded farm's files, which are closed to the service account.
    public_url = get_public_url() if options.listen and url == get_embedded_url() else None
    with ExitStack() as stack:
        if context.connection.is_shared and (socket_path := get_server_socket()):
            listener = stack.enter_context(bind_socket(socket_path))
            if os.geteuid() == 0:
                context.url, context.options = switch_to_service_account(url, options)
                context.connection.close()
                context.connection = StoreConnection(context.url)
                context.connection.open()
            stack.enter_context(serve_socket(context.url, listener))
        stack.callback(_resign_leadership, context)
        _start_listeners(context, stack)
        stack.callback(context.stopping.set)
        context.public_url = public_url or context.url
        for job in PERIODIC_JOBS:
            start_periodic_job(context, job)
        log.info("the server is up")
        _run_background_loop(context, signals)


def _start_listeners(context: ServerContext, stack: ExitStack) -> None:
    """Start the listeners that `context.options` select. `stack` closes them when the server stops."""
    if context.options.blob_directory:
        stack.enter_context(serve_blob_store(context, Path(context.options.blob_directory)))


def _run_background_loop(context: ServerContext, signals: int) -> None:
    """Seek or renew the leadership until `signals` is readable. The leader also does the timed work."""
    delay, reachable = 0.0, True
    while not select.select([signals], [], [], delay)[0]:
        sent_at, was_leader = time.monotonic(), context.is_leader
        try:
            with disable_retries():
                tick = leadership.run_tick(context.connection, context.instance)
        except UnreachableError as error:
            if reachable:
                log.warning("%s", error)
            delay, reachable = _RECONNECT_SECONDS, False
            continue
        context.leader_until = sent_at + leadership.TERM_SECONDS if tick.is_leader else 0
        if tick.is_leader and not was_leader:
            log.info("this server is the leader")
        delay, reachable = tick.delay, True


def _resign_leadership(context: ServerContext) -> None:
    context.leader_until = 0
    with suppress(UnreachableError), disable_retries():
        leadership.run_tick(context.connection, context.instance, resign=True)
