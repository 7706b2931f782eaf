"""Run attempts that are Python calls, one after another, in a reusable interpreter."""

import math
import os
import select
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from farm.model.calls import INITIALIZER, INITIALIZER_FAILED, Payload
from farm.model.limits import CALL_BYTES
from farm.store.attempts import AttemptRecord
from farm.store.calls import CallStep
from farm.store.claims import Claim
from farm.store.scripts import PAGE_SIZE
from workers import processes
from workers.clock import clock
from workers.python import call_worker
from workers.python.interpreter import Interpreter, Reply
from workers.runner.attempt import WATCHDOG_DELAY_SECONDS, CommandRunner
from workers.runner.lease import Lease, SignalFlags
from workers.runner.memory_limit import filter_inherited_rss
from workers.runner.output import OutputCapture
from workers.runner.program import PendingAttempt, Program
from workers.runner.watchdog import RunningTask, WatchdogFactory
from workers.shared_state import SharedState
lazy from farm.store.connection import StoreConnection

_IDLE_TIMEOUT_SECONDS = 10
# The time that an idle interpreter has to exit before it is terminated.
_EXIT_TIMEOUT_SECONDS = 1.0
# The interval at which a runner with an idle interpreter checks whether other work needs its slot.
_IDLE_POLL_SECONDS = 0.2
# To amortize its start-up, an interpreter keeps its slot against work of equal priority for this multiple of
# its start-up time, up to a maximum.
_STARTUP_AMORTIZATION_FACTOR = 10
_MAX_AMORTIZATION_SECONDS = 60
_MISSING_PAYLOAD = Payload("", b"")

type FinishedCall = tuple[AttemptRecord, bytes | None]
"""A call's attempt record, and its pickled result or an error code."""


class CallRunner(CommandRunner):
    """Runs calls in an interpreter that is reused while the runner claims calls of the same program.

    A call ends when the interpreter replies. If the interpreter does not reply, or the call leaves a process
    running, the call ends like a command, when the runner has no child left. The next call then gets a new
    interpreter.
    """

    def __init__(
        self,
        signals: SignalFlags,
        shared_state: SharedState,
        capture: OutputCapture,
        result_path: str,
        create_watchdog: WatchdogFactory,
        connection: StoreConnection,
    ) -> None:
        super().__init__(signals, shared_state, capture, result_path, create_watchdog)
        self._connection = connection
        self._interpreter: Interpreter | None = None
        self._program: Program | None = None
        self._pipes = ExitStack()
        self._step = CallStep(connection, 0, "")
        self._payloads: dict[int, Payload] = {}
        self._function: tuple[str, bytes | None] = "", None
        self._arguments: bytes | None = None
        self._initializer: bytes | None = None
        self._reply: Reply | None = None
        self._call_started_at: float | None = None
        self._idle_message: str | None = None
        self._batch_size = 2
        self._amortized_at = self._last_used_at = 0.0

    @property
    def amortized_at(self) -> float | None:
        """When the interpreter's start-up time is amortized, or None if there is no interpreter."""
        return self._amortized_at if self._interpreter else None

    def keep_for(self, program: Program | None) -> None:
        """Kill the interpreter and close its pipes, unless it belongs to `program`."""
        if program is not self._program:
            self._kill_interpreter()
            self._pipes.close()
            self._program, self._function = None, ("", None)

    def _kill_interpreter(self) -> None:
        if interpreter := self._interpreter:
            self._interpreter = None
            interpreter.close()
            with suppress(ChildProcessError):
                while True:
                    processes.send_signals(processes.list_descendants(), signal.SIGKILL)
                    os.wait()

    @contextmanager
    def open_claim(self, claim: Claim, program: Program) -> Iterator[None]:
        """Fetch the payloads of `claim` and capture the output of its calls."""
        assert program.launch.calls
        self._step = CallStep(self._connection, claim.job, program.launch.calls["token"])
        self._payloads = self._step.read_payloads(claim.ordinals)
        if self._interpreter and self._interpreter.descriptor in dict(self._interpreter.poller.poll(0)):
            # The interpreter died between two calls, so no call is charged with the failure.
            self._kill_interpreter()
        if not self._program:
            self._pipes.enter_context(self._capture.open_pipes(claim))
            self._program = program
            self._register_pipes()
        try:
            with self._capture.reuse_pipes(claim):
                yield
        finally:
            self._last_used_at = clock()
            if not self._interpreter:
                self.keep_for(None)

    def handle_idle_claim(self, lease: Lease) -> None:
        """Handle a claim without tasks: wait briefly for new calls, or stop the interpreter."""
        interpreter, program, signals, now = self._interpreter, self._program, self._signals, clock()
        if not (interpreter and program):
            return
        with self._capture.discard_output():
            if lease.claim.idle == "stay" and now < self._last_used_at + _IDLE_TIMEOUT_SECONDS:
                while not (signals.recalled or signals.terminating or interpreter.disconnected):
                    if (remaining := now + _IDLE_POLL_SECONDS - clock()) <= 0:
                        return
                    self._poll_events(interpreter, remaining)
                if not interpreter.disconnected:
                    return
            task = RunningTask(
                interpreter.pid,
                replace(program.scheduling, time=None, mem=0),
                lease,
                -1,
                now,
                self._create_watchdog,
            )
            task.get_watchdog().terminate_at(now + min(_EXIT_TIMEOUT_SECONDS, program.scheduling.grace))
            self._stop_interpreter(interpreter, task)
        lease.close()
        self.keep_for(None)

    def run_all(self, program: Program, lease: Lease) -> Iterator[FinishedCall]:
        """Run the claim's calls while the lease allows it, and yield each one after it has ended."""
        tasks = list(zip(lease.claim.ordinals, lease.claim.numbers, strict=True))
        position = 0
        while position < len(tasks) and not self.fault and lease.may_start(tasks[position][0]):
            self._fetch_call(program, tasks[position][0])
            if not lease.confirm(tasks[position][0]):
                return
            self._call_started_at = None
            finished = self._run_batch(program, lease, tasks[position : position + self._batch_size])
            # A call that prints or raises ends its batch, so the batch size adapts to how many calls the
            # previous batch completed.
            self._batch_size = min(max(2 * len(finished) + 2, self._batch_size // 2), PAGE_SIZE)
            yield from finished
            position += len(finished)
            record = self.run(program, lease, program.create_attempt(*tasks[position]))[0]
            if self._call_started_at is not None and record.start is not None:
                elapsed = max(0, record.start - lease.get_offset(self._call_started_at))
                record = record._replace(
                    start=record.start - elapsed, duration=(record.duration or 0) + elapsed
                )
            yield self._apply_reply(record)
            position += 1

    def _fetch_call(self, program: Program, ordinal: int) -> None:
        """Fetch a call's data before its attempt starts, so that a store outage is not a launch failure."""
        digest, arguments = self._payloads.get(ordinal, _MISSING_PAYLOAD)
        if digest != self._function[0]:
            self._function = digest, self._step.read_shared_value(digest)
        self._arguments, self._reply = arguments or self._step.read_arguments(ordinal), None
        self._idle_message = None
        assert program.launch.calls
        initializing = not self._interpreter and program.launch.calls["initializer"]
        self._initializer = self._step.read_shared_value(INITIALIZER) if initializing else b""

    def _run_batch(self, program: Program, lease: Lease, tasks: list[tuple[int, int]]) -> list[FinishedCall]:
        """Run consecutive small calls of one function as a batch, without a round trip for each.

        Return the finished calls. If a batch was started, `_call_started_at` is the start time of the next
        call.
        """
        interpreter, (digest, function), scheduling = self._interpreter, self._function, program.scheduling
        if not (interpreter and function) or program.launch.stdout or program.launch.stderr:
            return []
        calls = []
        for ordinal, number in tasks:
            payload = self._payloads.get(ordinal, _MISSING_PAYLOAD)
            if payload.function != digest or not payload.arguments:
                break
            calls.append((program.get_point(ordinal)[0], number, payload.arguments))
        if len(calls) < 2:
            return []
        started_at, finished = clock(), list[FinishedCall]()
        deadline = min(lease.batch_deadline, started_at + (scheduling.time or math.inf))
        entries = interpreter.run_batch(function, calls, deadline, scheduling.mem / 1024 or math.inf)
        for (ordinal, number), (ended_at, cpu, peak_kib, result) in zip(tasks, entries, strict=False):
            times = (
                lease.get_offset(started_at),
                int((ended_at - started_at) * 1e6),
                int((cpu - interpreter.recorded_cpu_seconds) * 1e6),
            )
            record = AttemptRecord(
                ordinal, number, "succeeded", 0, None, *times, filter_inherited_rss(peak_kib) or None, 0, 0
            )
            finished.append((record, result))
            started_at, interpreter.recorded_cpu_seconds = ended_at, cpu
        self._call_started_at = started_at
        return finished

    def _apply_reply(self, record: AttemptRecord) -> FinishedCall:
        """Combine `record` with the interpreter's reply, or explain in it why there was no reply."""
        reply = self._reply
        if record.outcome not in ("succeeded", "exit", "signal"):
            return record, None
        if reply is None:
            termination = (
                f"was killed by signal {record.signal}"
                if record.signal
                else f"exited with {record.exit_code}"
            )
            message = f"its interpreter {termination}" + (f": {record.message}" if record.message else "")
            return record._replace(outcome="signal" if record.signal else "exit", message=message), None
        if reply.outcome in (call_worker.LOAD_FAILED, call_worker.INITIALIZER_FAILED):
            error_code = INITIALIZER_FAILED if reply.outcome == call_worker.INITIALIZER_FAILED else None
            return record._replace(outcome="launch", exit_code=None, message=reply.message), error_code
        if reply.outcome == call_worker.RAISED:
            record = record._replace(message="; ".join(filter(None, (reply.message, self._idle_message))))
        return record, self._step.store_large_result(record.ordinal, record.number, reply.result) or None

    def _spawn_process(self, program: Program, attempt: PendingAttempt) -> int:
        invocation = attempt.invocation
        initializer, function, arguments = self._initializer, self._function[1], self._arguments
        if initializer is None or function is None or arguments is None:
            raise ValueError("the call's function or arguments are no longer in the store")
        if self._interpreter:
            self._capture.begin_task(attempt.ordinal)
            self._capture.open_files(program, invocation, attempt.number)
        else:
            calls, spawn_command = program.launch.calls, super()._spawn_process
            assert calls

            def spawn(descriptors: list[str]) -> int:
                argv = [call_worker.__file__, *descriptors, calls["python"], str(CALL_BYTES), *calls["path"]]
                command = invocation._replace(argv=invocation.argv + argv)
                return spawn_command(program, replace(attempt, invocation=command))

            self._interpreter = Interpreter(spawn, [self._signals.descriptor, *self._capture.readers])
        if self._call_started_at is None:
            self._interpreter.send_calls(function, [(attempt.index, attempt.number, arguments)], initializer)
        return self._interpreter.pid

    def _poll_events(self, interpreter: Interpreter, seconds: float) -> bool:
        """Handle the events that arrive within `seconds`. Return True if there was output."""
        has_output = False
        for descriptor, event in interpreter.poller.poll(seconds * 1000):
            if descriptor == interpreter.descriptor:
                interpreter.handle_event(event)
            elif descriptor == self._signals.descriptor:
                os.read(descriptor, 4096)
                # A process that the interpreter forked may keep the socket open after it exits.
                if os.waitid(os.P_PID, interpreter.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    interpreter.disconnected = not select.select([interpreter.descriptor], [], [], 0)[0]
            else:
                self._capture.copy_chunk(descriptor)
                has_output = True
        return has_output

    def _wait_for_exit(self, task: RunningTask) -> int:
        interpreter, task.started = self._interpreter, self._call_started_at or task.started
        assert interpreter
        timeout = 0 if self._call_started_at else WATCHDOG_DELAY_SECONDS
        while True:
            has_output = self._poll_events(interpreter, timeout)
            reply, now = interpreter.reply, clock()
            if reply or interpreter.disconnected:
                break
            timeout = task.started + WATCHDOG_DELAY_SECONDS - now
            if task.watchdog or timeout <= 0:
                timeout = self._poll_watchdog(task.get_watchdog(), now)
        self._reply, previous_cpu_seconds, status = reply, interpreter.recorded_cpu_seconds, 0
        if reply:
            if not previous_cpu_seconds:
                self._amortized_at = now + min(
                    _STARTUP_AMORTIZATION_FACTOR * (now - task.started - reply.seconds),
                    _MAX_AMORTIZATION_SECONDS,
                )
            interpreter.recorded_cpu_seconds, status = (
                reply.cpu_seconds,
                (reply.outcome != call_worker.RETURNED) << 8,
            )
            task.max_rss_kib = reply.peak_kib
            # Short calls end before the memory is sampled, but together they can exceed the limit.
            if 0 < task.scheduling.mem < reply.peak_kib * 1024:
                task.get_watchdog().check_memory(now)
            if not (reply.must_exit or (task.watchdog and task.watchdog.get_report().outcome)):
                if has_output:
                    self._drain_pipes()
                task.cpu = reply.cpu_seconds - previous_cpu_seconds
                return status
        watchdog = task.get_watchdog()
        if reply:
            watchdog.record_command_exit(now)
        exit_status = self._stop_interpreter(interpreter, task)
        task.cpu, self._idle_message = (
            max(0, task.cpu - previous_cpu_seconds),
            watchdog.get_report().idle_message,
        )
        return status if reply else exit_status

    def _stop_interpreter(self, interpreter: Interpreter, task: RunningTask) -> int:
        """Close the interpreter and wait until all its processes have exited. Return its wait status."""
        self._interpreter = None
        interpreter.close()
        # The interpreter's SIGCHLD may already have been consumed, so trigger another check for children.
        os.kill(os.getpid(), signal.SIGCHLD)
        return super()._wait_for_exit(task)
