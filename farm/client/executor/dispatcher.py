"""The Executor's back end, which sends calls to the farm and resolves their futures."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from typing import Any

from farm.client.executor import serialization
from farm.client.executor.future import CallFuture
from farm.client.executor.pending_calls import PendingCalls
from farm.client.executor.sender import POLL_INTERVAL_SECONDS, OutageRetrier, Sender
from farm.client.job import Job
from farm.errors import FarmError, NotFoundError
from farm.model.calls import INITIALIZER_FAILED, CallError
from farm.model.job.parent import get_parent_task
from farm.model.records import Task
from farm.model.states import FINAL_STATES
from farm.protocol.calls import (
    CallJob,
    FindCalls,
    JobCancelledError,
    JobClosedError,
    ReadCallResults,
    WithdrawCalls,
)

_CANCEL_TIMEOUT_SECONDS = 10
# A faulty node backs off after two failed calls, so it cannot reach this limit while healthy nodes exist.
_MAX_INITIALIZER_FAILURES = 10
# The interval between scans is at least this multiple of the last scan's duration.
_SCAN_INTERVAL_FACTOR = 20
_RUNNING_STATES = frozenset({"running", "unknown"})


def _was_cancelled_before_start(task: Task) -> bool:
    return task.state == "cancelled" and not task.attempts


def _build_error(task: Task) -> CallError:
    """Return the exception for a call that ended without a result."""
    name = f"call {task.job}.{task.index}"
    if task.state == "succeeded":
        return CallError(f"{name} succeeded, but its result was not collected in time and has expired", task)
    if task.state == "cancelled":
        return CallError(f"{name} was cancelled after it had started", task)
    if task.state == "skipped":
        return CallError(f"{name} was skipped: {task.message}", task)
    return CallError(f"{name} failed on {task.node}: {task.message or task.reason}", task)


class CallDispatcher:
    """Resolves the future of every call that it accepts, and then deletes the call's data from the store.

    It runs a sender thread (see `Sender`) and a receiver thread.
    """

    def __init__(self, job: Job, token: str, initializer: bytes | None) -> None:
        self._job, self._call_job, self._pid = job, CallJob(job.id, token), os.getpid()
        self._transport = job.transport
        self._retrier = OutageRetrier(job.transport, job.id)
        self._pending = PendingCalls(self._call_job, initializer)
        self._condition = self._pending.condition
        self._initializer_failure_count = 0
        self._has_received_result = False
        self._should_wait = True
        self._fatal_error: BaseException | None = None
        sender = Sender(self._call_job, self._pending, self._retrier, self._fail_pending_calls)
        self._threads = [
            threading.Thread(target=self._run_thread, args=(loop,), name=f"farm-{name}-{job}", daemon=True)
            for name, loop in (("receiver", self._receive_results), ("sender", sender.run))
        ]
        for thread in self._threads:
            thread.start()

    @property
    def is_forked(self) -> bool:
        """True in a forked child, which does not have the threads and must not change the job."""
        return os.getpid() != self._pid

    def check_open(self) -> None:
        """Raise RuntimeError or BrokenExecutor unless calls are accepted."""
        if self.is_forked:
            raise RuntimeError("this Executor belongs to the parent process: create another after a fork")
        if error := self._fatal_error:
            raise BrokenExecutor(f"the Executor accepts no more calls: {error}") from error
        if self._pending.closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def add_call(self, call: CallFuture[Any]) -> None:
        """Queue `call` for the sender thread. This never waits for the store."""
        with self._condition:
            self.check_open()
            if not self._pending.unsent:
                self._condition.notify_all()
            self._pending.unsent[call] = None

    def close(self, cancel: bool = False) -> None:
        """Stop accepting calls. With `cancel`, also withdraw those that have not started."""
        if self.is_forked:
            return
        with self._condition:
            self._pending.closed = True
            self._condition.notify_all()
            calls = [*self._pending.sent.values(), *self._pending.unsent] if cancel else []
        self.withdraw_calls(calls)

    def join(self) -> bool:
        """After `close`, wait for every future and for the job. Return True if the threads have exited."""
        # A future's callback runs in one of the threads, which cannot join itself.
        if self.is_forked or threading.current_thread() in self._threads:
            return False
        for thread in self._threads if self._should_wait else ():
            thread.join()
        if self._should_wait and isinstance(self._fatal_error, JobClosedError | CallError | None):
            with suppress(NotFoundError):
                self._retrier.call(self._job.wait)
        self._should_wait = False
        return not any(thread.is_alive() for thread in self._threads)

    def abort(self) -> bool:
        """Cancel the job and return True if that is confirmed. Otherwise `join` no longer waits."""
        if self.is_forked:
            return False
        with self._condition:
            unsent = self._pending.take_unsent(list(self._pending.unsent))
        self._resolve_all(unsent, CallFuture.set_cancelled)
        try:
            self._job.cancel()
        except FarmError as error:
            self._should_wait = False
            self._fail_pending_calls(error)
            print(f"farm: {error}\nfarm: calls may still run: use `farm cancel {self._job}`", file=sys.stderr)
            return False
        return True

    def withdraw_calls(self, calls: Sequence[CallFuture[Any]]) -> None:
        """Cancel those of `calls` that can be guaranteed never to run."""
        if self.is_forked or not calls:
            return
        pending = self._pending
        with self._condition:
            unsent = pending.take_unsent(calls)
            ordinals = sorted(call.ordinal for call in calls if call.ordinal in pending.sent)
        self._resolve_all(unsent, CallFuture.set_cancelled)
        if ordinals and not self._retrier.in_outage:
            self._withdraw_sent_calls(ordinals)

    def _withdraw_sent_calls(self, ordinals: list[int]) -> None:
        pending, last_ordinal = self._pending, ordinals[-1]
        with self._condition:
            self._condition.wait_for(
                lambda: last_ordinal < pending.stored_count or last_ordinal not in pending.sent,
                _CANCEL_TIMEOUT_SECONDS,
            )
        # A call counts as cancelled only once the store confirms it. After an error the receiver finds out.
        with suppress(FarmError):
            self._transport.send(WithdrawCalls(self._call_job, ordinals, retry=False))
            tasks = self._transport.send(FindCalls(self._job.id, ordinals, frozenset({"cancelled"})))
            self._resolve_from_records([task for task in tasks if _was_cancelled_before_start(task)])

    def is_running(self, call: CallFuture[Any]) -> bool:
        """Return True if a node is running `call`, and False if not or if the store does not respond."""
        request = FindCalls(self._job.id, [call.ordinal], _RUNNING_STATES, retry=False)
        with suppress(FarmError):
            return call.ordinal >= 0 and bool(self._transport.send(request))
        return False

    def _resolve_from_records(self, tasks: Sequence[Task]) -> None:
        """Resolve the futures of calls that ended without a result."""
        tasks_by_ordinal = {task.ordinal: task for task in tasks}
        with self._condition:
            calls = self._pending.take_sent(tasks_by_ordinal)

        def resolve_call(call: CallFuture[Any]) -> None:
            if _was_cancelled_before_start(task := tasks_by_ordinal[call.ordinal]):
                call.set_cancelled()
            else:
                call.set_exception(_build_error(task))

        self._resolve_all(calls.values(), resolve_call)

    def _resolve_all(
        self, calls: Iterable[CallFuture[Any]], resolve_call: Callable[[CallFuture[Any]], None]
    ) -> None:
        """Apply `resolve` to every call even if a callback raises, since no other thread holds them now."""
        first_error = None
        for call in calls:
            try:
                resolve_call(call)
            except BaseException as error:
                if not call.done():
                    call.set_exception(error)
                first_error = first_error or error
        if first_error and threading.current_thread() not in self._threads:
            raise first_error
        if first_error:
            traceback.print_exception(first_error)

    def _run_thread(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except BaseException as error:
            self._fail_pending_calls(error)

    def _fail_pending_calls(self, error: BaseException, first_ordinal: int = 0) -> None:
        """Stop accepting calls, and fail the unsent ones and the sent ones from `first_ordinal` on."""
        pending = self._pending
        with self._condition:
            self._fatal_error, pending.closed = self._fatal_error or error, True
            sent = pending.take_sent([ordinal for ordinal in pending.sent if ordinal >= first_ordinal])
            calls = [*sent.values(), *pending.take_unsent(list(pending.unsent))]

        def resolve_call(call: CallFuture[Any]) -> None:
            if isinstance(error, JobCancelledError):
                call.set_cancelled()
            else:
                broken_error = BrokenExecutor(str(error))
                broken_error.__cause__ = error
                call.set_exception(broken_error)

        self._resolve_all(calls, resolve_call)

    def _receive_results(self) -> None:
        pending, scan_at = self._pending, 0.0
        while True:
            with self._condition:
                self._condition.wait_for(lambda: pending.sent or pending.is_finished)
                if pending.is_finished:
                    return
            self._collect_results(POLL_INTERVAL_SECONDS)
            if (now := time.monotonic()) >= scan_at:
                self._scan_ended_calls()
                scan_at = now + max(POLL_INTERVAL_SECONDS, _SCAN_INTERVAL_FACTOR * (time.monotonic() - now))

    def _collect_results(self, timeout: float) -> bool:
        """Read the next results and resolve their futures. Return True if there were any."""
        request = ReadCallResults(self._call_job, self._pending.result_position, timeout, get_parent_task())
        response = self._retrier.send(request)
        results = response.results
        pickles = {ordinal: data for ordinal, data in results.items() if data and data != INITIALIZER_FAILED}
        with self._condition:
            calls = self._pending.take_completed(response.position, pickles)
        self._has_received_result |= bool(pickles)

        def resolve_call(call: CallFuture[Any]) -> None:
            value, error = serialization.load_result(pickles[call.ordinal], self._job.id, call.ordinal + 1)
            if error is None:
                call.set_result(value)
            else:
                call.set_exception(error)

        self._resolve_all(calls.values(), resolve_call)
        if len(pickles) < len(results):
            ordinals = sorted(results.keys() - pickles.keys())
            tasks = self._retrier.send(FindCalls(self._job.id, ordinals, FINAL_STATES))
            self._resolve_from_records(tasks)
            if failed_tasks := [task for task in tasks if results[task.ordinal] == INITIALIZER_FAILED]:
                self._record_initializer_failures(failed_tasks)
        return bool(results)

    def _record_initializer_failures(self, tasks: Sequence[Task]) -> None:
        """Break the Executor if its initializer has never succeeded: each call would start an interpreter."""
        self._initializer_failure_count += len(tasks)
        if self._initializer_failure_count < _MAX_INITIALIZER_FAILURES or self._has_received_result:
            return
        error = _build_error(tasks[-1])
        with self._condition:
            self._fatal_error, self._pending.closed = self._fatal_error or error, True
            ordinals = list(self._pending.sent)
        with suppress(FarmError):
            self._transport.send(WithdrawCalls(self._call_job, ordinals))
        self._fail_pending_calls(error)

    def _scan_ended_calls(self) -> None:
        """Resolve the calls that ended without an entry in the result stream: lost, cancelled or skipped."""
        status = self._retrier.call(self._job.status)
        states = FINAL_STATES if status.final else FINAL_STATES - {"succeeded"}
        if states.isdisjoint(status.counts):
            return
        if status.final:
            self._drain_results()
        with self._condition:
            ordinals = list(self._pending.sent)
        if tasks := self._retrier.send(FindCalls(self._job.id, ordinals, states)):
            # A result is written atomically with its task's state, so any of theirs is in the stream by now.
            self._drain_results()
            self._resolve_from_records(tasks)

    def _drain_results(self) -> None:
        while self._collect_results(0):
            pass
