"""The future of one call."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from farm.client.executor.serialization import PickledFunction
from farm.model.calls import Payload


class CallController(Protocol):
    """The part of `CallDispatcher` that a future uses."""

    def withdraw_calls(self, calls: Sequence[CallFuture[Any]]) -> None:
        """Cancel those of `calls` that can be guaranteed never to run."""

    def is_running(self, call: CallFuture[Any]) -> bool:
        """Return True if a node is running `call`."""


class CallFuture[T](Future[T]):
    """A future that queries the store before it reports being cancelled or running.

    Only the thread that has removed it from `PendingCalls` may resolve it.
    """

    def __init__(
        self, controller: CallController, function: PickledFunction | None, payload: Payload
    ) -> None:
        super().__init__()
        self.ordinal = -1
        """The ordinal of the call's task, or -1 until the call is sent."""
        self.function, self.payload = function, payload
        self._controller = controller

    def cancel(self) -> bool:
        """Cancel the call unless a node has claimed or ever started it. True means that it never runs."""
        if not self.done():
            self._controller.withdraw_calls([self])
        return self.cancelled()

    def running(self) -> bool:
        """Return True if a node is running the call."""
        return not self.done() and self._controller.is_running(self)

    def set_cancelled(self) -> None:
        """Resolve the future as cancelled, and wake `wait` and `as_completed`."""
        try:
            super().cancel()
        finally:
            self.set_running_or_notify_cancel()
