"""In a runner: serve a launcher's requests during one claim, and enforce the lease and the limits."""

import math
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from farm.errors import FarmError
from farm.model.job.scheduling import SchedulingOptions
from farm.store.attempts import AttemptRecord
from farm.store.connection import StoreConnection
from workers import processes
from workers.claim_executor import RecordAttempt
from workers.clock import clock
from workers.launcher.process import LauncherProcess
from workers.runner.lease import Lease, SignalFlags
from workers.runner.output_log import OutputLog
from workers.runner.watchdog import RunningTask, Watchdog, WatchdogReport
from workers.shared_state import SharedState

# A launcher requests a watchdog for a task that outlasts a few milliseconds. A command gets one after this
# delay in any case, so that it cannot evade its limits by stopping its launcher.
_FORCED_WATCHDOG_SECONDS = 0.1
# How long a launcher may be silent while no watchdog has a live task: normally, and once the claim must end.
_SILENCE_TIMEOUT_SECONDS, _URGENT_SILENCE_TIMEOUT_SECONDS = 60, 5
_NO_PID = -1
_CALL_COMMANDS = ("HMGET", "HEXISTS", "HSET")


class LauncherError(Exception):
    """The launcher has exited or does not respond."""


class ClaimSupervisor:
    """The privileged side of one claim. Each method named `_on_*` handles the launcher's request `*`."""

    def __init__(
        self,
        launcher: LauncherProcess,
        lease: Lease,
        scheduling: SchedulingOptions,
        record_attempt: RecordAttempt,
        *,
        connection: StoreConnection,
        signals: SignalFlags,
        shared_state: SharedState,
        log: OutputLog,
    ) -> None:
        self.account_fault: str | None = None
        """Why the launcher cannot run tasks. It may be the user's own doing, so it drains no node."""
        self.node_fault: str | None = None
        self.amortized_at: float | None = None
        self._launcher, self._lease, self._scheduling = launcher, lease, scheduling
        self._record_attempt, self._connection, self._signals = record_attempt, connection, signals
        self._shared_state, self._log = shared_state, log
        self._task: RunningTask | None = None
        self._watchdog: Watchdog | None = None
        self._log_range = 0, 0
        self._is_sent = self._is_finished = False

    def run(self) -> None:
        """Have the launcher execute the claim. Raise LauncherError if it dies or stays silent."""
        launcher, signals, heard_at, due = self._launcher, self._signals, clock(), 0.0
        if launcher.is_waiting:
            self._on_get_claim(None, None)
        while not self._is_finished:
            try:
                requests, signalled = launcher.receive(min(max(0, due - clock()), 1))
            except EOFError:
                raise LauncherError from None
            if signalled:
                # The launcher may have been stopped, or may be waiting for a recall with an idle interpreter.
                is_urgent = signals.recalled or signals.terminating
                processes.send_signals([launcher.pid], signal.SIGCONT, *[signal.SIGURG] * is_urgent)
            for name, expects_reply, arguments in requests:
                self._handle_request(name, expects_reply, arguments)
            now = clock()
            if requests:
                heard_at = now
            due = self._poll_task(now)
            if (
                not self._is_sent
                and self._must_end(now)
                and now < launcher.started_at + _SILENCE_TIMEOUT_SECONDS
            ):
                return  # The commit releases the tasks, and the launcher goes on starting for the next claim.
            if now - heard_at > _URGENT_SILENCE_TIMEOUT_SECONDS:
                if self._watchdog and (self._watchdog.outcome is None or processes.list_descendants()):
                    heard_at = now
                elif self._must_end(now) or now - heard_at > _SILENCE_TIMEOUT_SECONDS:
                    raise LauncherError

    def _must_end(self, now: float) -> bool:
        signals = self._signals
        return (
            bool(self._watchdog) or signals.recalled or signals.terminating or now >= self._lease.expires_at
        )

    def _poll_task(self, now: float) -> float:
        """Poll or create the watchdog of the running task, and return the time of the next poll."""
        if self._task and not self._watchdog and not self._lease.claim.calls:
            if now < (due := self._task.started + _FORCED_WATCHDOG_SECONDS):
                return due
            self._watchdog = Watchdog(self._task)
        return self._watchdog.poll(now, self._signals) if self._watchdog else math.inf

    def _handle_request(self, name: str, expects_reply: bool, arguments: list[Any]) -> None:
        handler: Callable[..., object] = getattr(self, f"_on_{name}")
        try:
            reply = handler(*arguments)
        except (FarmError, OSError) as error:
            reply = error
        if expects_reply and name != "get_claim":
            self._launcher.send(reply)

    def _on_get_claim(self, fault: str | None, amortized_at: float | None) -> None:
        lease = self._lease
        self._launcher.is_waiting = self._is_finished = self._is_sent
        if self._is_sent:
            self.account_fault, self.amortized_at = fault, amortized_at
            self._task = self._watchdog = None
        else:
            self._is_sent = True
            self._launcher.send((lease.claim, lease.claimed_at, lease.batch_deadline, lease.expires_at))

    def _on_may_start(self, ordinal: int) -> bool:
        if not self._lease.may_start(ordinal):
            return False
        self._task = RunningTask(_NO_PID, self._scheduling, self._lease, ordinal, clock(), Watchdog)
        return True

    def _on_confirm_lease(self, ordinal: int) -> bool:
        return self._lease.confirm(ordinal)

    def _on_record_attempt(self, fields: list[Any], result: bytes | None, ends_batch: bool) -> None:
        if self._watchdog and self._watchdog.outcome:
            # It may have signalled an interpreter after the call had returned.
            ends_batch = True
        self._task, self._watchdog, self._log_range = None, None, (0, 0)
        self._record_attempt(AttemptRecord(*fields), result, ends_batch)

    def _on_supervise(self, ordinal: int, pid: int, started: float) -> None:
        scheduling = (
            replace(self._scheduling, time=None, mem=0) if self._lease.claim.idle else self._scheduling
        )
        if self._task and self._watchdog:
            self._task.pid = pid
        else:
            self._task = RunningTask(pid, scheduling, self._lease, ordinal, started, Watchdog)
            self._watchdog = Watchdog(self._task)

    def _on_record_command_exit(self, now: float) -> None:
        self._get_watchdog().record_command_exit(now)

    def _on_record_output_failure(self, now: float) -> None:
        self._get_watchdog().record_output_failure(now)

    def _on_terminate_at(self, deadline: float) -> None:
        self._get_watchdog().terminate_at(deadline)

    def _on_report_progress(self, now: float, reaped_cpu_seconds: float, result: bytes | None) -> None:
        self._get_watchdog().report_progress(now, reaped_cpu_seconds, result)

    def _on_check_memory(self, now: float) -> None:
        self._get_watchdog().check_memory(now)

    def _on_get_watchdog_report(self) -> WatchdogReport:
        return self._get_watchdog().get_report()

    def _get_watchdog(self) -> Watchdog:
        assert self._watchdog
        return self._watchdog

    def _on_is_terminating(self) -> bool:
        return self._signals.terminating

    def _on_is_stopping(self) -> bool:
        return self._shared_state.stopping

    def _on_append_to_log(self, ordinal: int, stream: int, data: bytes) -> tuple[int, int]:
        claim = self._lease.claim
        try:
            start, end = self._log.append(claim.job, claim.serial, ordinal, stream, data)
        except OSError as error:
            self.node_fault = f"cannot write its logs: {error.strerror}"
            raise
        self._log_range = self._log_range[0] if self._log_range[1] else start, end
        return start, end

    def _on_execute_command(self, command: str, key: str, *arguments: object) -> object:
        """Allow reading a blob, whose digest only its job's specification reveals, and the job's calls."""
        is_blob_read = command == "GET" and key.startswith("farm:blob:")
        if not (
            is_blob_read or (command in _CALL_COMMANDS and key == f"farm:calls:{self._lease.claim.job}:1")
        ):
            raise LauncherError
        return self._connection.execute_command(command, key, *arguments)

    def abort(self) -> None:
        """Kill the launcher and its tasks, and record every attempt that may have started."""
        exit_code = self._launcher.kill()
        processes.kill_descendants()
        lease, task, claim = self._lease, self._task, self._lease.claim
        reported = {report[0] for report in lease.reports}
        pending = [
            pair for pair in zip(claim.ordinals, claim.numbers, strict=False) if pair[0] not in reported
        ]
        if not claim.calls:
            # A launcher that dies before its first task also costs an attempt, or that could recur forever.
            pending = pending[:1] if task or not reported else []
        cause = f"was killed by signal {-exit_code}" if exit_code < 0 else f"exited with {exit_code}"
        report = self._watchdog and self._watchdog.get_report()
        for ordinal, number in pending:
            record = AttemptRecord(
                ordinal, number, "lost", message=f"its parent process, farm-launcher, {cause}"
            )
            if task and task.ordinal == ordinal:
                start, end = self._log_range
                record = record._replace(
                    start=lease.get_offset(task.started),
                    duration=int((clock() - task.started) * 1e6),
                    log_start=start,
                    log_length=end - start,
                )
                if report and report.outcome in ("cancelled", "timeout", "memory"):
                    record = record._replace(outcome=report.outcome, message=report.message)
            self._record_attempt(record, None, True)
