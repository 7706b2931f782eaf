"""Execute a claim's tasks. This is all the code of a node that touches a user's files or environment."""

import errno
import os
from collections.abc import Callable
from pathlib import Path

from farm.errors import NotFoundError, UnreachableError
from farm.store.attempts import AttemptRecord
from workers.python.call_runner import CallRunner
from workers.runner.attempt import CommandRunner
from workers.runner.lease import Lease, SignalFlags
from workers.runner.output import OutputCapture
from workers.runner.output_log import OutputLog
from workers.runner.program import PendingAttempt, Program, ProgramCache, Site
from workers.runner.watchdog import Watchdog, WatchdogFactory
from workers.shared_state import SharedState
lazy from farm.store.connection import StoreConnection

type RecordAttempt = Callable[[AttemptRecord, bytes | None, bool], None]
"""Takes an attempt's record, its result, and whether the claim must start no further task."""


def _must_end_batch(program: Program, record: AttemptRecord) -> bool:
    # Only the store knows whether a failure has reached the step's `max_failures`.
    return bool(program.scheduling.max_failures) and record.outcome != "succeeded"


class ClaimExecutor:
    """Runs in the runner on a single-account farm, and in a launcher on a shared one."""

    account_rejection: str | None = None
    """Always None, since only a LauncherPool changes account."""

    def __init__(
        self,
        site: Site,
        directory: Path,
        *,
        connection: StoreConnection,
        signals: SignalFlags,
        shared_state: SharedState,
        log: OutputLog,
        create_watchdog: WatchdogFactory = Watchdog,
    ) -> None:
        self._programs = ProgramCache(site, connection, directory)
        self._capture = OutputCapture(log)
        arguments = signals, shared_state, self._capture, str(directory / "result"), create_watchdog
        self._command_runner = CommandRunner(*arguments)
        self._call_runner = CallRunner(*arguments, connection)

    @property
    def amortized_at(self) -> float | None:
        """When the start-up time of the running interpreter is amortized, or None if there is none."""
        return self._call_runner.amortized_at

    def execute(self, lease: Lease, record_attempt: RecordAttempt) -> str | None:
        """Run the tasks that `lease` allows to start. Return the fault of the node, if one arose."""
        if lease.claim.idle:
            self._call_runner.handle_idle_claim(lease)
            return None
        try:
            return self._run_claim(lease, record_attempt)
        finally:
            self._programs.release()

    def release(self) -> None:
        """Kill the interpreter and delete the inputs, which consecutive claims share."""
        self._call_runner.keep_for(None)
        self._programs.remove_inputs()

    def _run_claim(self, lease: Lease, record_attempt: RecordAttempt) -> str | None:
        claim = lease.claim
        try:
            program = self._programs.get(claim)
            batch = (
                []
                if claim.calls
                else list(map(program.create_attempt, claim.ordinals, claim.numbers, strict=False))
            )
        except UnreachableError, NotFoundError:
            return None  # The commit releases the unstarted tasks.
        except OSError as error:
            return f"cannot write a task's script: {error.strerror}"
        self._call_runner.keep_for(program)
        try:
            if claim.calls:
                return self._run_calls(program, lease, record_attempt)
            return self._run_commands(program, lease, batch, record_attempt)
        except UnreachableError:
            return None  # The commit releases the calls whose arguments could not be read.
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            return f"cannot open a pipe: {error.strerror}"
        finally:
            os.chdir("/")
            lease.close()

    def _run_commands(
        self, program: Program, lease: Lease, batch: list[PendingAttempt], record_attempt: RecordAttempt
    ) -> str | None:
        runner = self._command_runner
        runner.fault = None
        with self._capture.open_pipes(lease.claim):
            runner.prepare(program, batch)
            for attempt in batch:
                if runner.fault or not lease.may_start(attempt.ordinal):
                    break
                record, result = runner.run(program, lease, attempt)
                record_attempt(record, result, _must_end_batch(program, record))
        return runner.fault

    def _run_calls(self, program: Program, lease: Lease, record_attempt: RecordAttempt) -> str | None:
        runner = self._call_runner
        runner.fault = None
        with runner.open_claim(lease.claim, program):
            for record, result in runner.run_all(program, lease):
                record_attempt(record, result, _must_end_batch(program, record))
        return runner.fault
