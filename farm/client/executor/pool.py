"""`farm.Executor`, and the job that holds its calls."""

import asyncio
import atexit
import concurrent.futures
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from types import TracebackType
from typing import Any, Unpack
lazy from multiprocessing.util import Finalize

from farm.client.client import Client
from farm.client.executor import serialization
from farm.client.executor.dispatcher import CallDispatcher
from farm.client.executor.future import CallFuture
from farm.client.executor.pending_calls import EMPTY_PAYLOAD
from farm.errors import InputError
from farm.model.calls import Payload
from farm.model.command.launch import CallSettings
from farm.model.job import option_parsers
from farm.model.job.options import SubmitOptions, parse_options
from farm.model.job.spec import JobSpec
from farm.model.limits import TASKS_PER_JOB
from farm.model.sweep.indices import IndexSet
from farm.model.sweep.product import Sweep

_COMMAND_ONLY_OPTIONS = (
    *("array", "grid", "glob", "each", "shell", "script", "script_text", "stdin"),
    *("group_by", "input_file", "output_file"),
    *("after_each", "match", "canary", "key", "skip_done"),
    *("after_each_any", "requeue_codes", "hold_codes", "tmpdir"),
)
_dispatchers: weakref.WeakSet[CallDispatcher] = weakref.WeakSet()


@atexit.register
def _join_dispatchers() -> None:
    """Wait for all pending calls before the program exits, as the standard executors do."""
    for dispatcher in list(_dispatchers):
        dispatcher.close()
        dispatcher.join()


@cache
def _register_child_finalizer(pid: int) -> None:
    """Register `_join_dispatchers` in a multiprocessing child, which does not run atexit handlers.

    `pid` is the cache key, so that this runs once per process.
    """
    if "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process():
        Finalize(None, _join_dispatchers, exitpriority=100)


def _is_interrupt(error: BaseException | None) -> bool:
    """Return True for Ctrl-C, which `asyncio.run` and notebooks deliver by cancelling the current task."""
    if isinstance(error, asyncio.CancelledError):
        # Awaiting one cancelled call also raises CancelledError, which must not cancel the other calls.
        with suppress(RuntimeError):
            task = asyncio.current_task()
            return bool(task and task.cancelling())
    return isinstance(error, KeyboardInterrupt)


def build_call_job(options: SubmitOptions, token: str, initializer: bool) -> JobSpec:
    """Return the specification of an Executor's job. Its one step has no tasks until calls are added."""
    for name in _COMMAND_ONLY_OPTIONS:
        if options.get(name):
            raise InputError(f"{name}= is for commands and does not apply to an Executor's calls: remove it")
    parsed = parse_options(options)
    if any("{index" in text for text in (parsed.get("cwd", ""), *parsed.get("env", {}).values())):
        raise InputError("calls share an interpreter, so cwd= and env= cannot hold {index}: pass an argument")
    python = parsed.pop("interpreter", None)
    # Another interpreter has its own libraries, which this process's import path must not shadow.
    path = [""] if python else [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    # Validating an array of two tasks detects output paths that tasks would share.
    command = {
        "command": option_parsers.parse_words(python or [sys.executable]),
        "array": IndexSet.parse("1-2"),
    }
    spec = JobSpec.from_parsed_options({"name": "calls"} | parsed | command, None)
    version = "{}.{}".format(*sys.version_info)
    calls = CallSettings(token=token, python=version, path=path, initializer=initializer)
    launch, sweep = replace(spec.steps[0].launch, calls=calls), Sweep(IndexSet.parse(f"1-{TASKS_PER_JOB}"))
    return replace(spec, steps=(replace(spec.steps[0], launch=launch, sweep=sweep),))


class Executor(concurrent.futures.Executor):
    """Runs Python calls on a farm. The Executor is one job, `job`, and each call is one of its tasks.

    The options are those of `Client.submit`, and apply to each call. `max_workers` sets `max_running`, and
    `interpreter` is the Python to run on the nodes, by default `sys.executable`. Each interpreter calls
    `initializer(*initargs)` before its first call.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        client: Client | None = None,
        **options: Unpack[SubmitOptions],
    ) -> None:
        if max_workers is not None:
            if max_workers <= 0 or options.get("max_running"):
                raise InputError(
                    "max_workers must be greater than 0, and cannot be combined with max_running"
                )
            options["max_running"] = max_workers
        if not (initializer is None or callable(initializer)):
            raise TypeError("initializer must be a callable")
        pickled_initializer = None
        if initializer is not None:
            # The pickler keeps the initializer's globals alive, so that their id() is not reused.
            pickled_initializer, self._initializer_pickler = serialization.dump_value(
                (initializer, tuple(initargs)), "the initializer"
            )
        token = os.urandom(8).hex()
        spec = build_call_job(options, token, pickled_initializer is not None)
        self._client, self._owns_client = client or Client(), client is None
        self.job = self._client.submit_spec(spec)
        """The job, for its tasks' records and output. It ends after `shutdown`."""
        for warning in self.job.warnings:
            print(f"farm: {warning}", file=sys.stderr)
        self._dispatcher = CallDispatcher(self.job, token, pickled_initializer)
        _dispatchers.add(self._dispatcher)
        _register_child_finalizer(os.getpid())
        weakref.finalize(self, self._dispatcher.close)

    def __repr__(self) -> str:
        return f"<farm.Executor of job {self.job}>"

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Wait for the calls. Ctrl-C, inside the block or during that wait, cancels them."""
        try:
            if not _is_interrupt(error):
                self.shutdown()
                return
        except KeyboardInterrupt:
            self._abort_calls()
            raise
        self._abort_calls()

    def _abort_calls(self) -> None:
        if self._dispatcher.abort():
            self.shutdown(cancel_futures=True)

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Schedule `fn(*args, **kwargs)`. It is pickled now, and a pickling error is set on the future."""
        return next(self._submit_calls(fn, [args], kwargs))

    def _submit_calls[T](
        self, fn: Callable[..., T], rows: Iterable[tuple[Any, ...]], keywords: dict[str, Any]
    ) -> Iterator[CallFuture[T]]:
        """Lazily submit one call for each tuple of positional arguments in `rows`."""
        dispatcher = self._dispatcher
        dispatcher.check_open()
        try:
            function, pickler = serialization.dump_function(fn)
        except Exception as error:
            for _ in rows:
                yield self._create_failed_future(error)
            return
        for row in rows:
            try:
                arguments = serialization.dump_value((fn, row, keywords), "the arguments", pickler)[0]
            except Exception as error:
                call: CallFuture[T] = self._create_failed_future(error)
            else:
                call = CallFuture(dispatcher, function, Payload(function.digest, arguments))
                dispatcher.add_call(call)
            yield call

    def _create_failed_future(self, error: Exception) -> CallFuture[Any]:
        call: CallFuture[Any] = CallFuture(self._dispatcher, None, EMPTY_PAYLOAD)
        call.set_exception(error)
        return call

    def map[T](
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Yield the results of `fn` in order. A timeout, an exception or closing the iterator cancels the
        rest.

        All calls are submitted at once, or at most `buffersize` ahead of the results that have been consumed.
        `chunksize` has no effect: each call is a task, and short calls are batched automatically.
        """
        if chunksize < 1 or (buffersize is not None and buffersize < 1):
            raise InputError("chunksize and buffersize must be at least 1")
        deadline = None if timeout is None else time.monotonic() + timeout
        self._dispatcher.check_open()
        unsubmitted = self._submit_calls(fn, zip(*iterables, strict=False), {})
        calls: deque[CallFuture[T]] = deque()
        try:
            calls.extend(islice(unsubmitted, buffersize))
        except BaseException:
            self._dispatcher.withdraw_calls(list(calls))
            raise
        return _iterate_results(self._dispatcher, calls, unsubmitted, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop accepting calls. With `wait`, return once the job and its interpreters have ended."""
        self._dispatcher.close(cancel_futures)
        if wait and self._dispatcher.join() and self._owns_client:
            self._client.close()


def _iterate_results[T](
    dispatcher: CallDispatcher,
    calls: deque[CallFuture[T]],
    unsubmitted: Iterator[CallFuture[T]],
    deadline: float | None,
) -> Iterator[T]:
    try:
        while calls:
            calls[0].exception(None if deadline is None else deadline - time.monotonic())
            calls.extend(islice(unsubmitted, 1))
            yield calls.popleft().result()
    finally:
        dispatcher.withdraw_calls([call for call in calls if not call.done()])
