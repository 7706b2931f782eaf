"""The base classes of pages and actions: authentication, the client, error responses and pagination."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlencode

from tornado import web

from farm.client.client import Client
from farm.client.selection import Selection
from farm.display import text
from farm.errors import FarmError, NotFoundError, PermissionDeniedError, UnreachableError
from farm.model.states import count_final
from farm.monitor import formatting
from farm.monitor.context import MonitorContext
from farm.monitor.flower_adapter import FlowerHandler
from farm.monitor.rows import format_task_url
from farm.monitor.summary import count_completed

type TemplateVariables = dict[str, object]

_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; base-uri 'none'"
)
_ERROR_STATUSES = (
    (NotFoundError, 404),
    (PermissionDeniedError, 403),
    (UnreachableError, 503),
    (FarmError, 409),
)
_ACTION_LABELS = {"cancel": "Cancelled", "hold": "Held", "release": "Released", "retry": "Retrying"}


class Pagination(NamedTuple):
    """Page `number`, counted from 1, of a list of `total` items."""

    number: int
    size: int
    total: int

    @property
    def rows(self) -> slice:
        return slice((self.number - 1) * self.size, min(self.number * self.size, self.total))

    @property
    def page_count(self) -> int:
        return max(1, -(-self.total // self.size))


def apply_action(selection: Selection, action: str) -> str:
    """Cancel, hold, release or retry `selection`, and return a message with the number of affected tasks."""
    # The page shows the processes exiting, so a cancellation does not wait for their grace period.
    change = selection.cancel(wait=False) if action == "cancel" else getattr(selection, action)()
    return f"{_ACTION_LABELS[action]} {text.format_count(change.tasks, 'task')}"


def _encode_utf8(value: str | bytes) -> bytes:
    return value if isinstance(value, bytes) else value.encode(errors="backslashreplace")


class AuthenticatedHandler(FlowerHandler):
    """A handler that requires a login."""

    thread_pool: ThreadPoolExecutor | None = None
    """Handlers that may wait for a node use their own pool, so that they cannot delay other pages."""

    is_for_all_users = True
    """False restricts the handler to administrators on a shared farm."""

    def prepare(self) -> None:
        if not self.current_user:
            raise web.HTTPError(401)

    @property
    def context(self) -> MonitorContext:
        context: MonitorContext = self.settings["farm"]
        return context

    @property
    def client(self) -> Client:
        """The logged-in user's client. Handlers send every request through it."""
        return self.context.get_client(self.current_user)

    async def run_in_thread[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function` outside the event loop. A `FarmError` ends the request with an error response."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self.thread_pool, function, *arguments)
        except FarmError as error:
            self.set_status(next(status for kind, status in _ERROR_STATUSES if isinstance(error, kind)))
            message = text.escape_control_characters(str(error))
            self.write_error_message(message[:1].upper() + message[1:])
            raise web.Finish from None

    def write_error_message(self, message: str) -> None:
        """Write the body of an error response."""
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.write(message)


class Action(AuthenticatedHandler):
    """Handles a button's POST request. `perform_action` takes the path arguments and returns a message."""

    thread_pool = ThreadPoolExecutor(16)
    perform_action: Callable[..., str]

    async def post(self, *path_arguments: str) -> None:
        self.write({"message": await self.run_in_thread(self.perform_action, *path_arguments)})


class Page(AuthenticatedHandler):
    """A page that static/live.js polls. `read_variables` takes the path arguments and fills `template`."""

    template: str
    read_variables: Callable[..., TemplateVariables]

    async def get(self, *path_arguments: str) -> None:
        self.set_header("Content-Security-Policy", _CONTENT_SECURITY_POLICY)
        self.render(self.template, **await self.run_in_thread(self.read_variables, *path_arguments))

    def write_error_message(self, message: str) -> None:
        self.write(self.render_string("farm-error.html", message=message, url_prefix=""))

    def get_pagination(self, total: int, size: int) -> Pagination:
        """Return the page that the query argument `page` selects."""
        return Pagination(
            self.get_integer_argument("page", 1, Pagination(1, size, total).page_count), size, total
        )

    def build_url(self, path: str | None = None, **changes: object) -> str:
        """Return `path`, or the current path, with the current query minus `page` and plus `changes`."""
        current = {name: self.get_text_argument(name) for name in self.request.query_arguments}
        arguments = current | {"page": None} | changes
        query = urlencode({name: value for name, value in arguments.items() if value}, errors="replace")
        return f"{path or self.request.path}{'?' if query else ''}{query}"

    def get_template_namespace(self) -> dict[str, Any]:
        namespace: dict[str, Any] = super().get_template_namespace()
        return namespace | {
            "build_url": self.build_url,
            "count_completed": count_completed,
            "count_final": count_final,
            "format_age": partial(formatting.format_age, self.context.summary.get_store_time()),
            "format_cell": formatting.format_cell,
            "format_run_time": formatting.format_run_time,
            "format_task_url": format_task_url,
            "text": text,
            # Replaces Tornado's private encoder, which fails on surrogates in names and parameters.
            "_tt_utf8": _encode_utf8,
        }
