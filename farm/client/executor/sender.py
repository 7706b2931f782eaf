"""The Executor's sender thread, which adds calls to the job, renews its lease and deletes released data."""

import sys
import time
from collections.abc import Callable
from functools import partial

from farm.client.executor.pending_calls import PendingCalls
from farm.client.transport import Transport
from farm.errors import RefusedError, UnreachableError
from farm.model.calls import START
from farm.protocol.base import Request
from farm.protocol.calls import AddCalls, CallJob, CallsDeferredError, RenewSubmitter

POLL_INTERVAL_SECONDS = 0.2
_MAX_RENEWAL_INTERVAL_SECONDS = 5


class OutageRetrier:
    """Retries requests for as long as the store is unreachable, so that an outage only delays calls."""

    def __init__(self, transport: Transport, job_id: int) -> None:
        self._transport, self._job_id = transport, job_id
        self.in_outage = False

    def send[Response](self, request: Request[Response]) -> Response:
        """Return the response to `request`."""
        return self.call(partial(self._transport.send, request))

    def call[T](self, function: Callable[[], T]) -> T:
        """Call `function` until it does not raise UnreachableError. Print one warning per outage."""
        while True:
            try:
                result = function()
            except UnreachableError as error:
                was_in_outage, self.in_outage = self.in_outage, True
                if not was_in_outage:
                    print(f"farm: the calls of job {self._job_id} wait, since {error}", file=sys.stderr)
                time.sleep(POLL_INTERVAL_SECONDS)
            else:
                self.in_outage = False
                return result


class Sender:
    """`on_refusal` is called with a permanent refusal and the first ordinal that the store does not have."""

    def __init__(
        self,
        job: CallJob,
        pending: PendingCalls,
        retrier: OutageRetrier,
        on_refusal: Callable[[BaseException, int], None],
    ) -> None:
        self._job, self._pending, self._retrier, self._on_refusal = job, pending, retrier, on_refusal
        self._deferred_batch: AddCalls | None = None
        """A batch for which the store had no room. It is sent again after each renewal."""
        self._accepts_calls = True

    def _should_close_job(self) -> bool:
        pending = self._pending
        return self._accepts_calls and pending.closed and not pending.unsent and not self._deferred_batch

    def _has_work(self) -> bool:
        pending = self._pending
        can_send = pending.can_send and not self._deferred_batch
        return can_send or pending.needs_cleanup or pending.is_finished or self._should_close_job()

    def run(self) -> None:
        """Send calls and renewals until no call is pending and none can be added."""
        pending, position = self._pending, START
        cleanup_at = renew_at = 0.0
        while True:
            with pending.condition:
                pending.condition.wait_for(self._has_work, POLL_INTERVAL_SECONDS)
                now, is_finished = time.monotonic(), pending.is_finished
                is_closing = is_finished or self._should_close_job()
                cleanup_due = is_closing or pending.needs_cleanup or now >= cleanup_at
                fields = pending.take_released_fields() if cleanup_due else []
            if is_closing:
                self._accepts_calls = False
            renewed = False
            if cleanup_due:
                cleanup_at = now + POLL_INTERVAL_SECONDS
                if is_closing or fields or position != pending.result_position or now >= renew_at:
                    position, renewed = pending.result_position, True
                    request = RenewSubmitter(self._job, fields, position, self._accepts_calls, is_finished)
                    renew_at = now + min(self._retrier.send(request) / 4, _MAX_RENEWAL_INTERVAL_SECONDS)
            if is_finished:
                return
            if renewed or not self._deferred_batch:
                self._send_batch()

    def _send_batch(self) -> None:
        pending, batch, self._deferred_batch = self._pending, self._deferred_batch, None
        try:
            with pending.condition:
                if not (batch.first_ordinal in pending.sent if batch else pending.can_send):
                    return
                batch = batch or pending.take_batch()
            self._retrier.send(batch)
        except RefusedError as error:
            with pending.condition:
                if isinstance(error, CallsDeferredError) and pending.will_free_memory:
                    self._deferred_batch = batch
                    return
            self._on_refusal(error, pending.stored_count)
            return
        with pending.condition:
            pending.stored_count += len(batch.payloads)
            pending.condition.notify_all()
