"""The table from request types to their handlers."""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, overload

from farm.protocol.base import Request, StreamRequest
from farm.service.access import Access, Principal
from farm.store.connection import StoreConnection
lazy from farm.service.authorization import handle_restricted_request

__all__ = ["Access", "Principal", "get_handler", "handle_request", "handles"]

type Handler[Result] = Callable[[StoreConnection, Principal, Any], Result]

_handlers: dict[type, Handler[Any]] = {}
_access: dict[type, Access] = {}


@overload
def handles[Response](
    request_type: type[Request[Response]], access: Access = ...
) -> Callable[[Handler[Response]], Handler[Response]]: ...
@overload
def handles[Item](
    request_type: type[StreamRequest[Item]], access: Access = ...
) -> Callable[[Handler[Iterable[Item]]], Handler[Iterable[Item]]]: ...
def handles(request_type: type, access: Access = Access.ADMIN) -> Callable[[Handler[Any]], Handler[Any]]:
    """Return a decorator that registers a function as the handler of `request_type`, for `access`."""

    def register(handler: Handler[Any]) -> Handler[Any]:
        _handlers[request_type], _access[request_type] = handler, access
        return handler

    return register


def get_handler(request_type: type) -> Handler[Any]:
    """Return the handler of `request_type`.

    Each family's service module is imported on first use, so that a command loads only what it calls.
    """
    if request_type not in _handlers:
        import_module(request_type.__module__.replace("farm.protocol.", "farm.service.", 1))
    return _handlers[request_type]


def handle_request(connection: StoreConnection, principal: Principal, request: object) -> Any:
    """Authorize `request`, and return its response or the iterable of its items."""
    handler = get_handler(type(request))
    if not principal.is_admin:
        return handle_restricted_request(connection, principal, request, _access[type(request)], handler)
    return handler(connection, principal, request)
