"""The monitor's HTTP server: Flower's application with farm's routes and the poller."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import prometheus_client
from tornado import httputil, web
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets

from farm.client.client import Client
from farm.client.in_process import InProcessTransport
from farm.errors import InputError, RefusedError
from farm.monitor.context import MonitorContext
from farm.monitor.flower_adapter import FlowerAdapter, WorkerPage, WorkersPage
from farm.monitor.log_cache import LogCache
from farm.monitor.metrics import MetricsCollector
from farm.monitor.pages import analysis, flower, job, jobs, nodes, task
from farm.monitor.poller import Poller
from farm.monitor.row_feed import RowFeed
from farm.monitor.sign_in import Sessions, SignInHandler
from farm.monitor.summary import FarmSummary
from farm.protocol.identity import RegisterMonitor

_SIGN_IN_PATH = "/sign-in"
_JOB_PATH = r"/jobs/([0-9]{1,15})"
_TASK_PATH = _JOB_PATH + r"/([^/]+)/([0-9]{1,9})"
_ACTION_SUFFIX = "/(cancel|hold|release|retry)"
_ROUTES: list[Any] = [
    ("/", web.RedirectHandler, {"url": "/jobs", "permanent": False}),
    ("/jobs/?", jobs.JobsPage),
    (_JOB_PATH, job.JobPage),
    (_JOB_PATH + "/analysis", analysis.AnalysisFragment),
    (_JOB_PATH + _ACTION_SUFFIX, job.JobAction),
    (_TASK_PATH, task.TaskPage),
    (_TASK_PATH + "/output", task.OutputFragment),
    (_TASK_PATH + _ACTION_SUFFIX, task.TaskAction),
    ("/nodes/?", nodes.NodesPage),
    ("/nodes/([^/]+)/(drain|resume)", nodes.NodeAction),
    ("/workers", WorkersPage),
    ("/worker/(.+)", WorkerPage),
    ("/broker", flower.BrokerPage),
    ("/api/queues/length", flower.QueueLengthsHandler),
    ("/api/task/revoke/(.+)", flower.RevokeAction),
    ("/metrics", flower.MetricsHandler),
    ("/assets/(.*)", web.StaticFileHandler, {"path": str(Path(__file__).with_name("static"))}),
]


class _DefaultHeaders(web.OutputTransform):
    """Forbids framing, to prevent clickjacking, and makes browsers revalidate assets after an upgrade."""

    def transform_first_chunk(
        self, status_code: int, headers: httputil.HTTPHeaders, chunk: bytes, finishing: bool
    ) -> tuple[int, httputil.HTTPHeaders, bytes]:
        headers["X-Frame-Options"] = "DENY"
        headers.setdefault("Cache-Control", "no-cache")
        return status_code, headers, chunk


def serve(
    client: Client,
    address: str,
    port: int,
    credentials: str,
    on_ready: Callable[[str, bool], None],
    socket_path: str | None = None,
) -> None:
    """Serve the farm of `client` until SIGTERM or SIGINT.

    `credentials` is USER:PASSWORD. `on_ready` receives the URL, and True if `address` is loopback.
    With `socket_path`, that of a shared farm's server, users sign in with a link instead.
    """
    try:
        sockets = bind_sockets(port, address)
    except UnicodeError:
        raise InputError(f"--address {address!r} is not a host; give one such as 127.0.0.1") from None
    except OSError as error:
        raise RefusedError(
            f"cannot listen on {address}:{port}: {error.strerror}. Choose another --port or --address."
        ) from None
    # These variables would override the settings of the Celery app and of Flower.
    for name in [name for name in os.environ if name.startswith(("CELERY_", "FLOWER_"))]:
        del os.environ[name]
    _configure_logging()

    host = f"[{address}]" if ":" in address else address
    url = f"http://{host}:{sockets[0].getsockname()[1]}/jobs"
    is_loopback = all(ipaddress.ip_address(listener.getsockname()[0]).is_loopback for listener in sockets)
    if socket_path:
        is_wildcard = ipaddress.ip_address(sockets[0].getsockname()[0]).is_unspecified
        public_url = url.replace(host, socket.gethostname(), 1) if is_wildcard else url
        client.transport.send(RegisterMonitor(public_url.removesuffix("/jobs") + _SIGN_IN_PATH))
    asyncio.run(
        _run_server(
            _create_client(client), sockets, credentials, lambda: on_ready(url, is_loopback), socket_path
        )
    )


def _configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    # The poller logs an outage once. These loggers would repeat it, and log each failed login as well.
    logging.getLogger("flower.events").setLevel(logging.CRITICAL)
    for name in ("tornado.general", "flower", "kombu"):
        logging.getLogger(name).setLevel(logging.ERROR)
    logging.getLogger("tornado.access").disabled = True


def _create_client(original: Client) -> Client:
    """Return a client like `original` that does not retry, so that pages report an outage immediately."""
    client = Client(original.url, owner=original.owner)
    client.transport = InProcessTransport(
        client.url, client.owner, remedy="the monitor keeps retrying", retry_timeout=0
    )
    return client


async def _run_server(
    client: Client,
    sockets: list[socket.socket],
    credentials: str,
    on_ready: Callable[[], None],
    socket_path: str | None,
) -> None:
    loop, stop_event = asyncio.get_running_loop(), asyncio.Event()
    adapter, summary = FlowerAdapter(client.url, credentials, _DefaultHeaders), FarmSummary(client)
    poller = Poller(
        client, summary, RowFeed(client, adapter), lambda: loop.call_soon_threadsafe(stop_event.set)
    )
    prometheus_client.REGISTRY.register(MetricsCollector(summary))
    # A single-account farm has one login, which acts as the user who started the monitor.
    context = MonitorContext(lambda _user: client, summary, LogCache(), adapter)
    if socket_path:
        sessions = Sessions(socket_path)
        context = replace(context, get_client=sessions.get_client)
        adapter.set_authenticator(sessions.authenticate)
        adapter.application.add_handlers(".*", [(_SIGN_IN_PATH, SignInHandler, {"client": client})])
    adapter.application.settings["farm"] = context
    adapter.application.add_handlers(".*", _ROUTES)

    server = HTTPServer(adapter.application)
    server.add_sockets(sockets)
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, stop_event.set)
    adapter.start_event_receiver()
    poller.start()
    on_ready()
    await stop_event.wait()
    server.stop()
    await server.close_all_connections()
    if poller.error:
        raise poller.error
