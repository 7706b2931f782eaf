"""Run one attempt, from spawning its command until all of its processes have exited."""

import errno
import os
import select
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress

from farm.model.job.scheduling import SchedulingOptions
from farm.model.limits import RESULT_BYTES
from farm.store.attempts import AttemptRecord
from workers.clock import clock
from workers.runner.environment import choose_temporary_directory
from workers.runner.file_tracker import FileTracker
from workers.runner.lease import Lease, SignalFlags
from workers.runner.memory_limit import filter_inherited_rss
from workers.runner.output import OutputCapture, open_nonblocking
from workers.runner.program import PendingAttempt, Program
from workers.runner.spawn import EXEC_FAILED, Spawner
from workers.runner.watchdog import (
    RunningTask,
    Watchdog,
    WatchdogFactory,
    WatchdogReport,
    get_node_stop_outcome,
)
from workers.shared_state import SharedState

# Spawn errors that indicate a fault of the node, not of the task.
_NODE_ERRORS = frozenset({errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE})
# Supervision (limits and lease renewal) begins only after a task has run this long.
WATCHDOG_DELAY_SECONDS = 0.01
_FIRST_PROGRESS_SECONDS, _PROGRESS_SECONDS = 1, 2
_MAX_MESSAGE_LENGTH = 200
_SUCCESS = "succeeded", None
# A system shutdown signals all processes at once, so the supervisor may handle SIGTERM after the runner.
_NODE_STOP_DELAY_SECONDS = 0.2


def _get_last_line(tail: bytes) -> str | None:
    lines = tail.decode(errors="replace").strip().splitlines()
    return lines[-1].strip()[:_MAX_MESSAGE_LENGTH] if lines else None


def _check_output_files(paths: tuple[str, ...]) -> tuple[str, str | None]:
    """Return the outcome and message of a successful command that declared the output files `paths`."""
    missing_path = next((path for path in paths if not os.path.exists(path)), None)
    return _SUCCESS if missing_path is None else ("missing_output", missing_path[-2 * _MAX_MESSAGE_LENGTH :])


class CommandRunner:
    """Spawn commands and collect their outcomes.

    The runner is a subreaper, so it has no children exactly when all processes of a task have exited.
    """

    def __init__(
        self,
        signals: SignalFlags,
        shared_state: SharedState,
        capture: OutputCapture,
        result_path: str,
        create_watchdog: WatchdogFactory,
    ) -> None:
        self.fault: str | None = None
        """The node fault that failed the last attempt, if any. It drains the node."""
        self._signals, self._capture, self._result_path = signals, capture, os.fsencode(result_path)
        self._shared_state, self._create_watchdog = shared_state, create_watchdog
        self._poller = select.poll()
        self._registered_readers: dict[int, int] = {}
        self._spawner = Spawner()
        self._file_tracker = FileTracker()
        self._tmpdir: tempfile.TemporaryDirectory[str] | None = None

    def prepare(self, program: Program, attempts: list[PendingAttempt]) -> None:
        """Prepare all attempts of a batch at once, which is faster than between tasks, on cold CPU caches."""
        self._file_tracker.prepare(program, attempts)
        launch = program.launch
        if not (launch.stdin or launch.stdout or launch.stderr or launch.tmpdir):
            # A command that cannot be encoded raises again in `run`, which records the failure.
            with suppress(ValueError):
                for attempt in attempts:
                    attempt.spawn = self._prepare_spawn(program, attempt)

    def run(
        self, program: Program, lease: Lease, attempt: PendingAttempt
    ) -> tuple[AttemptRecord, bytes | None]:
        """Run one attempt. Return its record and the content of its FARM_RESULT file, if any."""
        snapshot = self._file_tracker.take_snapshot(program, attempt)
        started = clock()
        try:
            task = RunningTask(
                self._spawn_process(program, attempt),
                program.scheduling,
                lease,
                attempt.ordinal,
                started,
                self._create_watchdog,
            )
        except (OSError, ValueError) as error:
            return self._record_spawn_failure(error, attempt, lease.get_offset(started)), None
        status = self._wait_for_exit(task)
        ended, exit_code = clock(), os.waitstatus_to_exitcode(status)
        if exit_code == EXEC_FAILED and (
            failure := self._spawner.read_exec_error(attempt.invocation.argv[0])
        ):
            return self._record_spawn_failure(failure, attempt, lease.get_offset(started)), None
        if self._tmpdir:
            self._remove_tmpdir()
        (log_start, log_length), peak_kib = self._capture.end_task(), filter_inherited_rss(task.max_rss_kib)
        report = task.watchdog.get_report() if task.watchdog else None
        if report:
            peak_kib = max(peak_kib, report.peak_kib)
        outcome, message = (
            self._classify_exit(task.scheduling, report, exit_code)
            if exit_code or report or self._capture.error
            else _SUCCESS
        )
        if attempt.invocation.output_files and outcome == "succeeded":
            outcome, message = _check_output_files(attempt.invocation.output_files)
        if report and report.idle_message:
            message = "; ".join(filter(None, (message, report.idle_message)))
        record = AttemptRecord(
            attempt.ordinal,
            attempt.number,
            outcome,
            exit_code if exit_code >= 0 else None,
            -exit_code if exit_code < 0 else None,
            lease.get_offset(started),
            int((ended - started) * 1e6),
            int(task.cpu * 1e6),
            peak_kib or None,
            log_start,
            log_length,
            message,
            snapshot.compare(),
            code=attempt.code,
        )
        return record, self._take_result() if os.path.lexists(self._result_path) else None

    def _classify_exit(
        self, scheduling: SchedulingOptions, report: WatchdogReport | None, exit_code: int
    ) -> tuple[str, str | None]:
        """Return the outcome and message of an attempt whose command exited with `exit_code`."""
        capture = self._capture
        if capture.error and capture.log_failed:
            self.fault = f"cannot write its logs: {capture.error.strerror}"
        if report and report.outcome == "terminated":
            return self._classify_termination(scheduling)
        if report and report.outcome and report.outcome != "output":
            return report.outcome, report.message
        if capture.error:
            return "output", f"its output could not be written: {capture.error.strerror}"
        if exit_code == 0:
            return _SUCCESS
        if exit_code < 0 and self._signals.terminating:
            return self._classify_termination(scheduling)
        if exit_code in scheduling.requeue_codes:
            return "deferred", None
        if exit_code in scheduling.hold_codes:
            return "held", f"exit code {exit_code} holds it until it is released"
        return "exit" if exit_code > 0 else "signal", _get_last_line(capture.tail)

    def _classify_termination(self, scheduling: SchedulingOptions) -> tuple[str, str]:
        """Return the outcome and message of an attempt that a SIGTERM to the runner interrupted.

        Unless the node is stopping, the task itself may have sent the signal, so it counts towards `reruns`.
        """
        if not self._shared_state.stopping:
            time.sleep(_NODE_STOP_DELAY_SECONDS)
        if self._shared_state.stopping:
            return get_node_stop_outcome(scheduling)
        return "lost", "its parent process, farm-runner, received signal TERM"

    def _prepare_spawn(self, program: Program, attempt: PendingAttempt, stdin: int = -1) -> Callable[[], int]:
        invocation, search_path = attempt.invocation, program.search_path
        task_variables = {"FARM_INDEX": attempt.index, "FARM_ATTEMPT": attempt.number, "PWD": invocation.cwd}
        task_variables.update(invocation.env)
        if self._tmpdir:
            task_variables["TMPDIR"] = self._tmpdir.name
        if "PATH" in task_variables:
            search_path = os.fsencode(invocation.env["PATH"])
        environment = program.environment + [
            os.fsencode(f"{name}={value}") for name, value in task_variables.items()
        ]
        stdio = stdin, *self._capture.get_writers(program, invocation)
        return self._spawner.prepare(
            invocation.argv, environment, search_path, stdio, program.umask, program.preexec
        )

    def _spawn_process(self, program: Program, attempt: PendingAttempt) -> int:
        invocation = attempt.invocation
        os.chdir(invocation.cwd)
        self._capture.begin_task(attempt.ordinal)
        for path in invocation.input_files:
            os.stat(path)  # A missing input raises OSError, which fails the attempt before it starts.
        if attempt.spawn:
            return attempt.spawn()
        if program.launch.tmpdir:
            self._tmpdir = tempfile.TemporaryDirectory(
                prefix="farm-task-",
                dir=choose_temporary_directory(program.tmpdir_parent),
                ignore_cleanup_errors=True,
            )
        self._capture.open_files(program, invocation, attempt.number)
        stdin = open_nonblocking(invocation.stdin, os.O_RDONLY) if invocation.stdin else -1
        try:
            return self._prepare_spawn(program, attempt, stdin)()
        finally:
            if stdin >= 0:
                os.close(stdin)

    def _remove_tmpdir(self) -> None:
        if self._tmpdir:
            self._tmpdir.cleanup()
            self._tmpdir = None

    def _record_spawn_failure(self, error: Exception, attempt: PendingAttempt, offset: int) -> AttemptRecord:
        self._remove_tmpdir()
        self._capture.end_task()
        outcome, message = "launch", str(error)
        if isinstance(error, OSError):
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)
            if error.errno in _NODE_ERRORS:
                outcome, self.fault = "requeued", f"cannot start tasks: {error.strerror}"
        message = message[-2 * _MAX_MESSAGE_LENGTH :]
        return AttemptRecord(
            attempt.ordinal,
            attempt.number,
            outcome,
            start=offset,
            duration=0,
            log_start=0,
            log_length=0,
            message=message,
        )

    def _register_pipes(self) -> None:
        self._poller, self._registered_readers = select.poll(), self._capture.readers
        for descriptor in (self._signals.descriptor, *self._registered_readers):
            self._poller.register(descriptor, select.POLLIN)

    def _wait_for_exit(self, task: RunningTask) -> int:
        """Copy output and reap children until none is left. Return the command's wait status."""
        capture, signals = self._capture, self._signals
        if self._registered_readers is not capture.readers:
            self._register_pipes()
        poll = self._poller.poll
        status: int | None = None
        timeout = WATCHDOG_DELAY_SECONDS
        progress_at = task.started + _FIRST_PROGRESS_SECONDS
        while True:
            signalled = False
            for descriptor, _ in poll(timeout * 1000):
                if descriptor == signals.descriptor:
                    os.read(descriptor, 4096)
                    signalled = True
                else:
                    capture.copy_chunk(descriptor)
            try:
                while signalled and (reaped := os.wait4(-1, os.WNOHANG))[0]:
                    pid, child_status, usage = reaped
                    task.cpu += usage.ru_utime + usage.ru_stime
                    if usage.ru_maxrss > task.max_rss_kib:
                        task.max_rss_kib = usage.ru_maxrss
                    status = child_status if pid == task.pid else status
            except ChildProcessError:
                if poll(0):
                    self._drain_pipes()
                assert status is not None
                return status
            now = clock()
            timeout = task.started + WATCHDOG_DELAY_SECONDS - now
            if task.watchdog is None and timeout > 0:
                continue
            if status is not None:
                task.get_watchdog().record_command_exit(now)
            if now >= progress_at:
                progress_at = now + _PROGRESS_SECONDS
                task.get_watchdog().report_progress(now, task.cpu, self._read_result())
            timeout = self._poll_watchdog(task.get_watchdog(), now)

    def _poll_watchdog(self, watchdog: Watchdog, now: float) -> float:
        """Run the watchdog's due checks, and return the timeout in seconds for the next poll."""
        if self._capture.error:
            watchdog.record_output_failure(now)
        return min(max(0, watchdog.poll(now, self._signals) - clock()), 1)

    def _drain_pipes(self) -> None:
        """Empty the pipes. A pipe holds at most 16 chunks, so more can only come from a foreign writer."""
        for _ in range(32):
            drained = True
            for descriptor, _ in self._poller.poll(0):
                if descriptor != self._signals.descriptor:
                    self._capture.copy_chunk(descriptor)
                    drained = False
            if drained:
                return

    def _read_result(self) -> bytes | None:
        """Read the result file. One byte beyond RESULT_BYTES is kept, to show truncation."""
        with suppress(OSError), open(open_nonblocking(self._result_path, os.O_RDONLY), "rb") as file:
            return file.read(RESULT_BYTES + 1)
        return None

    def _take_result(self) -> bytes | None:
        """Read and delete the result file."""
        result = self._read_result()
        # The next task uses the same path, so remove it even if the task created a directory there.
        try:
            os.unlink(self._result_path)
        except OSError:
            shutil.rmtree(self._result_path, ignore_errors=True)
        return result
