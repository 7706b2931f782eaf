"""The transport that runs the service in the client's process, with its own connection to the store."""

from collections.abc import Generator

from farm.protocol.base import Request, StreamRequest
from farm.service.dispatch import Principal, handle_request
from farm.store.connection import StoreConnection


class InProcessTransport:
    """A `Transport` that calls handlers directly, without encoding requests or responses.

    `remedy` is appended to the error message when the store is unreachable. A store call that fails is
    retried for `retry_timeout` seconds.
    """

    def __init__(self, url: str, user: str, *, remedy: str | None = None, retry_timeout: float = 10) -> None:
        self.connection = StoreConnection(url, remedy=remedy, retry_timeout=retry_timeout)
        self._principal = Principal(user, is_admin=True)

    @property
    def address(self) -> str:
        return str(self.connection.address)

    def send[Response](self, request: Request[Response]) -> Response:
        response: Response = handle_request(self.connection, self._principal, request)
        return response

    def stream[Item](self, request: StreamRequest[Item]) -> Generator[Item]:
        yield from handle_request(self.connection, self._principal, request)

    def is_reachable(self) -> bool:
        return self.connection.is_reachable()

    def close(self) -> None:
        self.connection.close()
