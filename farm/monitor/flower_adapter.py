"""Every use of Flower's private API: its options, handler base class, event state and templates.

Flower has no extension interface, so its version is pinned. The monitor's acceptance tests fail if
anything that this module relies on changes.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from celery.events.state import Task as CeleryTask
from celery.events.state import Worker
from flower.app import Flower
from flower.options import options
from flower.urls import settings
from flower.utils import search
from flower.views import BaseHandler
from flower.views.tasks import TASK_COLUMNS
from flower.views.workers import WorkersView, WorkerView
from tornado import template, web
from tornado.ioloop import IOLoop

from farm.endpoint.address import StoreAddress
from farm.endpoint.broker import create_celery_app
from farm.model.records import NodeStatus
from farm.monitor.rows import FlowerRow, TaskLocator
from farm.protocol.monitoring import QueueStatus

_MAX_ROWS = 10_000
_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
_TABS_TAG = '<ul class="app-nav navbar-nav">'
_ACTIONS_TAG = '<div class="detail-actions">'
_CONFIRMATION = (
    "data-confirm=\"Cancel {{ 'task' if task.locator else 'all tasks of job' }} {{ task.uuid }}?"
    ' Cancelled tasks cannot be retried."'
)
_TEMPLATE_PATCHES = {
    "base.html": {
        "</head>": '<link rel="stylesheet" href="/assets/farm.css">'
        '<script type="module" src="/assets/confirm.js"></script></head>'
    },
    "navbar.html": {
        _TABS_TAG: _TABS_TAG + '{% include "farm-tabs.html" %}',
        "<span>Flower</span>": '<span>farm <small class="muted">in Flower</small></span>',
    },
    "task.html": {
        "{% if not read_only %}": "{% if True %}",
        'id="task-terminate"': f'id="task-terminate" {_CONFIRMATION}',
        'id="task-revoke"': f'id="task-revoke" {_CONFIRMATION}',
        _ACTIONS_TAG: _ACTIONS_TAG
        + '<a class="btn btn-outline-primary" href="{{ task.url }}">Open in farm</a>',
    },
    # A worker's Celery tasks are dispatch messages, which have no page to link to.
    "worker.html": {"{% raw task_link(reverse_url('task', task['id']), task['id']) %}": "{{ task['id'] }}"},
}
_COLUMN_HEADINGS = {
    "name": "Job",
    "uuid": "Id",
    "state": "State",
    "args": "Index",
    "kwargs": "Parameters",
    "result": "Outcome",
    "received": "Since",
    "runtime": "Run time",
    "worker": "Node",
}
_get_flower_user = BaseHandler.get_current_user


def _get_current_user(handler: Any) -> object:
    """Reject non-ASCII credentials with status 401. Flower's comparison raises TypeError for them."""
    try:
        return _get_flower_user(handler)
    except TypeError:
        raise web.HTTPError(401) from None


def _get_worker_name(node: str) -> str:
    return f"farm@{node}"


class _TemplateLoader(template.Loader):
    """Loads farm-*.html from this package, and other templates from Flower with `_TEMPLATE_PATCHES`."""

    def _create_template(self, name: str) -> template.Template:
        directory = _TEMPLATE_DIRECTORY if name.startswith("farm-") else Path(self.root)
        source = (directory / name).read_text("utf-8")
        for old, new in _TEMPLATE_PATCHES.get(name, {}).items():
            if old not in source:
                raise LookupError(f"Flower's {name} no longer contains {old}")
            source = source.replace(old, new)
        return template.Template(source, name=name, loader=self)


class FlowerHandler(BaseHandler):  # type: ignore[misc]
    """Flower's base handler, which provides `current_user` and rejects cross-site POST requests."""

    def get_text_argument(self, name: str) -> str:
        """Return a query argument without Flower's HTML escaping, or "" if it is absent."""
        return str(self.get_argument(name, "", escape=False))

    def get_integer_argument(self, name: str, default: int, maximum: int) -> int:
        """Return a query argument clamped between 1 and `maximum`. A non-integer causes status 400."""
        return max(1, min(int(self.get_argument(name, default, type=int)), maximum))

    def render_broker_page(self, queues: Sequence[QueueStatus]) -> None:
        """Respond with Flower's Broker page for `queues`."""
        rows = [
            {
                "name": queue.name,
                "messages": queue.message_count,
                "messages_ready": queue.message_count,
                "consumers": queue.consumer_count,
            }
            for queue in queues
        ]
        self.render("broker.html", broker_url=self.application.broker_uri, queues=rows)


def _find_node(handler: web.RequestHandler, worker_name: str) -> NodeStatus | None:
    nodes = handler.settings["farm"].summary.nodes or ()
    return next((node for node in nodes if _get_worker_name(node.name) == worker_name), None)


class WorkersPage(WorkersView):  # type: ignore[misc]
    """Counts active tasks in the store. Flower keeps the count of the last heartbeat after a worker exits."""

    def _as_dict(self, worker: Worker) -> dict[str, Any]:
        node = _find_node(self, worker.hostname)
        active_count = len(node.running) if node and node.state != "silent" else 0
        return {**super()._as_dict(worker), "active": active_count}


class WorkerPage(WorkerView):  # type: ignore[misc]
    """Shows the node's slots as its concurrency. Celery's figure includes the threads that run no task."""

    def prepare(self) -> None:
        self._node = _find_node(self, self.path_args[0])
        if self._node and self._node.state in ("stopped", "silent"):
            # The worker cannot be inspected, and the cached reply lists tasks that no longer run.
            replies: dict[str, Any] = {method: {} for method in self.application.inspector.inspect_methods}
            self.application.workers[self.path_args[0]] = replies | {"stats": {"broker": {}, "total": {}}}

    def render(self, template_name: str, **variables: Any) -> None:
        if self._node and (worker := variables.get("worker")):
            worker["stats"] = worker["stats"] | {"pool": {"max-concurrency": self._node.slots}}
        super().render(template_name, **variables)


class FlowerAdapter:
    """A Flower application for the farm at `url`. Create it in the running event loop.

    `credentials` is USER:PASSWORD for HTTP basic authentication.
    """

    def __init__(self, url: str, credentials: str, transform: type[web.OutputTransform]) -> None:
        options.basic_auth = [credentials]
        BaseHandler.get_current_user = _get_current_user
        # Flower's actions control Celery tasks and pools, which farm manages. Revoke has its own route.
        options.read_only = True
        options.enable_events = False
        options.max_tasks = _MAX_ROWS
        options.purge_offline_workers = 3600
        search.MIN_SUBSTRING_LENGTH = 1
        TASK_COLUMNS.update(_COLUMN_HEADINGS)
        options.tasks_columns = ",".join(_COLUMN_HEADINGS)
        self._flower = Flower(
            capp=create_celery_app(StoreAddress.parse(url)),
            options=options,
            io_loop=IOLoop.current(),
            **settings,
            template_loader=_TemplateLoader(settings["template_path"]),
            transforms=[transform],
        )
        self.application: web.Application = self._flower
        self._state = self._flower.events.state
        self._loop = asyncio.get_running_loop()

    def set_authenticator(self, authenticate: Callable[[Any], str]) -> None:
        """Replace basic authentication. `authenticate` returns a handler's user, or ends the request."""
        BaseHandler.get_current_user = lambda handler: authenticate(handler)

    def start_event_receiver(self) -> None:
        """Start receiving the heartbeats of the Celery workers."""
        self._flower.events.start()

    def purge_offline_metrics(self) -> None:
        """Remove Flower's metrics of workers that have been offline for an hour."""
        self._flower.purge_offline_worker_metrics()

    def get_load_averages(self, node: str) -> list[float] | None:
        """Return the load averages in the last heartbeat of the node's worker, or None if it is offline."""
        worker = self._state.workers.data.get(_get_worker_name(node))
        return worker.loadavg if worker and worker.alive else None

    def has_row(self, row_id: str) -> bool:
        """Return True if the Tasks page has this row. Reading `data` leaves the eviction order unchanged."""
        return row_id in self._state.tasks.data

    def get_row_task(self, row_id: str) -> TaskLocator | None:
        """Return the task that a row shows, or None if the row is absent or shows a job or a batch."""
        return getattr(self._state.tasks.data.get(row_id), "locator", None)

    def put_rows(self, rows: list[FlowerRow], ended_counts: Counter[tuple[str, str]]) -> None:
        """Add or replace rows, and add `ended_counts` by node and state to the Workers page. Thread-safe."""
        self._loop.call_soon_threadsafe(self._update_state, rows, ended_counts)

    def _update_state(self, rows: list[FlowerRow], ended_counts: Counter[tuple[str, str]]) -> None:
        # Sending Celery events instead would create a metric for each job name and a heartbeat for each row.
        state = self._state
        for row in rows:
            if not self.has_row(row.uuid) and len(state.tasks) >= state.tasks.limit:
                state.search_engine.remove(state.tasks.popitem(last=False)[0])
            worker = Worker(_get_worker_name(row.node)) if row.node else None
            state.tasks[row.uuid] = task = CeleryTask(cluster_state=state, worker=worker, **vars(row))
            state.search_engine.upsert(task)
        for (node, task_state), count in ended_counts.items():
            state.counter[_get_worker_name(node)].update(
                {"task-received": count, f"task-{task_state}": count}
            )
