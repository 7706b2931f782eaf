"""The interface through which a client sends requests to the service."""

from collections.abc import Generator
from typing import Protocol

from farm.protocol.base import Request, StreamRequest


class Transport(Protocol):
    """A channel to the service for one user. Implementations are thread-safe and fork-safe."""

    @property
    def address(self) -> str:
        """The farm's address for messages, without credentials."""

    def send[Response](self, request: Request[Response]) -> Response:
        """Return the response to `request`, or raise the `FarmError` that its handler raised."""

    def stream[Item](self, request: StreamRequest[Item]) -> Generator[Item]:
        """Yield the response items. Iterating starts the request, and closing the generator ends it."""

    def is_reachable(self) -> bool:
        """Return True if the farm responds now, without retries."""

    def close(self) -> None:
        """Close the connections. A later request opens them again."""
