"""A runner's main loop: for each dispatch message, claim, run and commit tasks until none is left."""

import logging
import os
import signal
import socket
import time
from contextlib import suppress
from functools import partial

from farm.backoff import generate_delays
from farm.errors import UnreachableError
from farm.store import attempts
from farm.store.attempts import AttemptRecord
from farm.store.claims import Claimant, DispatchMessage
from farm.store.connection import StoreIdentityError
from farm.store.packing import unpack
from workers import processes
from workers.claim_executor import ClaimExecutor
from workers.clock import clock
from workers.launcher.pool import LauncherPool
from workers.node import Node
from workers.node_scripts import execute_with_scripts
from workers.runner.lease import Lease, SignalFlags, compute_batch_window
from workers.runner.output_log import OutputLog
from workers.runner.program import Site
from workers.spool import Spool
from workers.state_directory import is_directory_deleted

log = logging.getLogger(__name__)

_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.02, 0.5


class _AbortError(Exception):
    """The runner must exit while the store is unreachable. Recovery commits its spool later."""


def main(node: Node, name: str, supervisor: socket.socket) -> int:
    """Handle dispatch messages from the `supervisor` socket until it closes. Return the exit status."""
    try:
        runner = Runner(node, name)
    except OSError as error:
        node.shared_state.report_fault(f"cannot write its spool: {error.strerror}")
        node.remove_runner_directory(name)
        return 0
    try:
        with suppress(ConnectionError):
            while not runner.signals.terminating:
                dispatch_message, pipes, _, _ = socket.recv_fds(supervisor, 4096, 1)
                if not dispatch_message:
                    break
                try:
                    os.set_inheritable(pipes[0], False)
                    runner.run_claims(DispatchMessage(*unpack(dispatch_message)))
                    supervisor.send(b".")
                finally:
                    os.close(pipes[0])
    except _AbortError:
        return 0
    except StoreIdentityError:
        log.warning("discarding results: the store was wiped or replaced")
    finally:
        runner.close()
    node.remove_runner_directory(name)
    return 0


class Runner:
    """Claim and run tasks, one at a time."""

    def __init__(self, node: Node, name: str) -> None:
        directory = node.runners_directory / name
        processes.become_subreaper()
        self.signals = SignalFlags()
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        (directory / "pid").write_text(str(os.getpid()))
        self._node = node
        self._spool = Spool(directory)
        self._claimant = Claimant(node.connect(), node.registration.name, name, node.registration.instance)
        self._log = OutputLog(node.registration.logs, name)
        self._executor = (LauncherPool if node.registration.switches_user else ClaimExecutor)(
            Site.from_node(node, name),
            directory,
            connection=self._claimant.connection,
            signals=self.signals,
            shared_state=node.shared_state,
            log=self._log,
        )
        self._serial = 0
        self._round_trips = 0.0, 0.0
        self._fault: str | None = None

    def run_claims(self, dispatch_message: DispatchMessage) -> None:
        """Run claims until the store has none for this node or the Celery worker stops consuming."""
        lease = self._commit_claim(None, dispatch_message)
        try:
            while lease:
                self._node.shared_state.last_claim_at = time.monotonic()
                self._spool.rewind()
                execute = partial(self._executor.execute, lease, partial(self._record_attempt, lease))
                if lease.claim.node_scripts and not lease.claim.idle:
                    fault = execute_with_scripts(self._node, lease, self.signals, execute)
                else:
                    fault = execute()
                self._fault = self._fault or fault
                lease = self._commit_claim(lease, None)
        finally:
            self._executor.release()

    def close(self) -> None:
        """Stop the launchers, if there are any."""
        if isinstance(self._executor, LauncherPool):
            self._executor.close()

    def _get_interpreter_age(self) -> str | None:
        if (amortized_at := self._executor.amortized_at) is None:
            return None
        return "young" if clock() < amortized_at else "old"

    def _may_claim(self, dispatch_message: DispatchMessage | None) -> bool:
        node = self._node
        dispatched = dispatch_message is not None or (
            node.shared_state.consuming and os.getppid() == node.registration.pid
        )
        return dispatched and not (self.signals.terminating or self._fault)

    def _commit_claim(self, ended: Lease | None, dispatch_message: DispatchMessage | None) -> Lease | None:
        """Commit the `ended` claim and return a lease on the next. Retry while the store is unreachable."""
        delays = None
        while True:
            # Each request has a new serial, so the store can reject one that the network delayed.
            self._serial += 1
            claim_next = self._may_claim(dispatch_message)
            self.signals.recalled = False
            sent, window = clock(), compute_batch_window(min(self._round_trips))
            try:
                claim = self._claimant.commit_and_claim(
                    ended.claim.serial if ended else None,
                    ended.reports if ended else (),
                    serial=self._serial,
                    claim_next=claim_next,
                    dispatch_message=dispatch_message,
                    task_duration=ended.task_duration if ended else None,
                    batch_window=int(window * 1e6),
                    log_offsets=self._log.offsets,
                    drain_reason=self._fault,
                    interpreter_age=self._get_interpreter_age(),
                    account_rejection=self._executor.account_rejection,
                )
            except UnreachableError as error:
                # A dispatch message shows that the node's existing connections work and that it appears
                # healthy, so log that this new connection fails.
                if dispatch_message and delays is None:
                    log.warning("a runner cannot claim tasks: %s", error)
                self._spool.sync()
                if self.signals.terminating or is_directory_deleted(self._node):
                    raise _AbortError from None
                delays = delays or generate_delays(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
                time.sleep(next(delays))
                continue
            self._executor.account_rejection = None
            # The batch window uses the shorter of the last two round trips, which ignores a single outlier.
            self._fault, self._round_trips = None, (self._round_trips[1], clock() - sent)
            return claim and Lease(self._claimant, claim, sent, window, self.signals, self._node)

    def _record_attempt(
        self, lease: Lease, record: AttemptRecord, result: bytes | None, ends_batch: bool
    ) -> None:
        if ends_batch:
            lease.end_batch()
        report = attempts.build_report(record, result)
        lease.reports.append(report)
        lease.first_duration = lease.first_duration or record.duration or 0
        try:
            self._spool.add(lease.claim.serial, report)
        except OSError as error:
            self._fault = f"cannot write its spool: {error.strerror}"
            lease.end_batch()
