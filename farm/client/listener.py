"""Calls callbacks for events from a background thread."""

import threading
from collections.abc import Callable, Generator
from contextlib import closing

from farm.errors import WaitTimeoutError
from farm.model.records import Event

type Callback = Callable[[Event], object]


class Listener:
    """A thread that calls the callbacks until `events` ends, `stop` is called, or a callback raises."""

    def __init__(
        self, events: Generator[Event | None], on_task: Callback | None, on_job: Callback | None
    ) -> None:
        self._events, self._on_task, self._on_job = events, on_task, on_job
        self._is_stopping = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._dispatch_events, name="farm-listener", daemon=True)
        self._thread.start()

    def _dispatch_events(self) -> None:
        try:
            with closing(self._events):
                for event in self._events:
                    if self._is_stopping:
                        return
                    if event and (callback := self._on_job if event.step is None else self._on_task):
                        callback(event)
        except BaseException as error:
            self._error = error

    def join(self, timeout: float | None = None) -> None:
        """Wait for the last callback to return. If a callback raised an exception, raise it here."""
        self._thread.join(timeout)
        if self._thread.is_alive():
            raise WaitTimeoutError(f"not finished after {timeout:g} s; the listener continues")
        if self._error:
            raise self._error

    def stop(self) -> None:
        """Stop calling the callbacks. This may be called from a callback."""
        self._is_stopping = True
        if threading.current_thread() is not self._thread:
            self.join()
