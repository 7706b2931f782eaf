"""The calls that have no outcome yet, and the data that the store holds for them. This module does no I/O."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any

from farm.client.executor.future import CallFuture
from farm.errors import RefusedError
from farm.model.calls import (
    INITIALIZER,
    MAX_CALLS_PER_REQUEST,
    START,
    Payload,
    ResultPosition,
    get_field_names,
)
from farm.model.limits import CALLS_IN_STORE_BYTES, TASKS_PER_JOB
from farm.protocol.calls import AddCalls, CallJob

EMPTY_PAYLOAD = Payload("", b"")
_MAX_BATCH_BYTES = 4 * 2**20
_CLEANUP_THRESHOLD_BYTES = 8 * 2**20


class PendingCalls:
    """A call moves from `unsent` to `sent`. The thread that removes it from either must resolve its future.

    Callers must hold `condition`.
    """

    def __init__(self, job: CallJob, initializer: bytes | None) -> None:
        self.condition = threading.Condition()
        self.unsent: OrderedDict[CallFuture[Any], None] = OrderedDict()
        self.sent: dict[int, CallFuture[Any]] = {}
        self.stored_count = 0
        """The number of calls that the store has acknowledged."""
        self.result_position = START
        """The position up to which results have been collected."""
        self.closed = False
        self._job, self._initializer = job, initializer
        self._next_ordinal = 0
        self._reference_counts: Counter[str] = Counter()
        """The number of sent calls by function digest."""
        self._shared_sizes: dict[str, int] = {}
        """The sizes of the functions and the initializer that are in the store."""
        self._released_fields: list[str] = []
        self._stored_bytes = self._released_bytes = 0

    @property
    def can_send(self) -> bool:
        """True if there are unsent calls, and the job's data in the store is below its limit."""
        return bool(self.unsent) and (self._stored_bytes < CALLS_IN_STORE_BYTES or not self.sent)

    @property
    def needs_cleanup(self) -> bool:
        """True if so much data has been released that it should be deleted immediately."""
        return self._released_bytes > _CLEANUP_THRESHOLD_BYTES

    @property
    def will_free_memory(self) -> bool:
        """True if the store holds data of earlier calls, which will be deleted in due course."""
        return bool(self._released_fields) or next(iter(self.sent), self.stored_count) < self.stored_count

    @property
    def is_finished(self) -> bool:
        """True if no call is pending and none can be added."""
        return self.closed and not self.unsent and not self.sent

    def take_batch(self) -> AddCalls:
        """Assign ordinals to the oldest unsent calls, move them to `sent`, and return their request."""
        first_ordinal = self._next_ordinal
        if first_ordinal >= TASKS_PER_JOB:
            raise RefusedError(f"a job may have {TASKS_PER_JOB:,} calls; use another Executor for the rest")
        batch = AddCalls(self._job, first_ordinal, [], {})
        byte_limit = min(self._stored_bytes + _MAX_BATCH_BYTES, CALLS_IN_STORE_BYTES)
        if self._initializer:
            self._add_shared_value(batch, INITIALIZER, self._initializer)
        call_count = min(len(self.unsent), MAX_CALLS_PER_REQUEST // 2, TASKS_PER_JOB - first_ordinal)
        for ordinal in range(first_ordinal, first_ordinal + call_count):
            call, _ = self.unsent.popitem(last=False)
            call.ordinal, self.sent[ordinal], payload = ordinal, call, call.payload
            assert call.function
            self._add_shared_value(batch, payload.function, call.function.content)
            self._reference_counts[payload.function] += 1
            self._stored_bytes += len(payload.arguments)
            batch.payloads.append(payload)
            if self._stored_bytes >= byte_limit:
                break
        self._next_ordinal += len(batch.payloads)
        return batch

    def _add_shared_value(self, batch: AddCalls, name: str, content: bytes) -> None:
        if name not in self._shared_sizes:
            batch.shared_values[name], self._shared_sizes[name] = content, len(content)
            self._stored_bytes += len(content)

    def take_sent(self, ordinals: Iterable[int]) -> dict[int, CallFuture[Any]]:
        """Remove and return those of `ordinals` that are in `sent`, and release their fields."""
        taken = {}
        for ordinal in ordinals:
            if call := self.sent.pop(ordinal, None):
                taken[ordinal], payload = call, call.payload
                self._released_fields += get_field_names(ordinal, payload)
                self._reference_counts[payload.function] -= 1
                self._stored_bytes -= len(payload.arguments)
                self._released_bytes += len(payload.arguments)
                call.function, call.payload = None, EMPTY_PAYLOAD
        self.condition.notify_all()
        return taken

    def take_completed(self, position: ResultPosition, ordinals: Iterable[int]) -> dict[int, CallFuture[Any]]:
        """Like `take_sent`, and also release the results up to `position`."""
        self._released_bytes += position.size - self.result_position.size
        self.result_position = position
        return self.take_sent(ordinals)

    def take_unsent(self, calls: Iterable[CallFuture[Any]]) -> list[CallFuture[Any]]:
        """Remove and return those of `calls` that are in `unsent`."""
        taken = [call for call in calls if call in self.unsent]
        for call in taken:
            del self.unsent[call]
            call.function, call.payload = None, EMPTY_PAYLOAD
        self.condition.notify_all()
        return taken

    def take_released_fields(self) -> list[str]:
        """Return the fields that the store can delete.

        They must be deleted before the next batch is sent, since it may store the same function again.
        """
        fields, self._released_fields, self._released_bytes = self._released_fields, [], 0
        for name in list(self._shared_sizes):
            if not (self.sent if name == INITIALIZER else self._reference_counts[name]):
                self._stored_bytes -= self._shared_sizes.pop(name)
                del self._reference_counts[name]
                fields.append(name)
        return fields
