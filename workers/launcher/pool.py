"""In a runner: choose, start and reuse the launcher for each claim's account."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from farm.errors import NotFoundError, UnreachableError
from farm.model.job.scheduling import SchedulingOptions
from farm.store import blobs, specs
from farm.store.attempts import AttemptRecord
from farm.store.claims import Claim
from farm.store.connection import StoreConnection
from workers import processes
from workers.accounts import Account, AccountError, resolve_account
from workers.claim_executor import RecordAttempt
from workers.clock import clock
from workers.launcher.process import LauncherProcess, remove_launcher_files
from workers.launcher.supervision import ClaimSupervisor, LauncherError
from workers.runner.lease import Lease, SignalFlags
from workers.runner.output_log import OutputLog
from workers.runner.program import Site, apply_claim
from workers.shared_state import SharedState

_MAX_LAUNCHERS = 3
_RELEASE_TIMEOUT_SECONDS = 5


def _choose_parent_directory() -> str:
    """Return the node's TMPDIR if every user can create files in it, and otherwise /tmp."""
    with suppress(KeyError, OSError):
        if os.stat(os.environ["TMPDIR"]).st_mode & 0o1777 == 0o1777:
            return os.environ["TMPDIR"]
    return "/tmp"


class LauncherPool:
    """Has the interface of ClaimExecutor, and delegates each claim to the one in a launcher."""

    def __init__(
        self,
        site: Site,
        directory: Path,
        *,
        connection: StoreConnection,
        signals: SignalFlags,
        shared_state: SharedState,
        log: OutputLog,
    ) -> None:
        self.amortized_at: float | None = None
        self.account_rejection: str | None = None
        """Why this node cannot run the last claim's account."""
        self._site, self._directory, self._connection = site, directory, connection
        self._signals, self._shared_state, self._log = signals, shared_state, log
        self._launchers: dict[int, LauncherProcess] = {}
        self._active: LauncherProcess | None = None
        self._step: tuple[tuple[int, str], Account, SchedulingOptions] | None = None

    def execute(self, lease: Lease, record_attempt: RecordAttempt) -> str | None:
        """Execute a claim as its owner. Return the reason to drain the node, if there is one."""
        claim = lease.claim
        try:
            account, scheduling = self._load_step(claim)
            launcher = self._get_launcher(account)
        except UnreachableError, NotFoundError:
            return None  # The commit releases the unstarted tasks.
        except AccountError as error:
            self._reject_account(claim, str(error), record_attempt)
            return None
        except OSError as error:
            return f"cannot start a launcher: {error.strerror}"
        supervisor = ClaimSupervisor(
            launcher,
            lease,
            scheduling,
            record_attempt,
            connection=self._connection,
            signals=self._signals,
            shared_state=self._shared_state,
            log=self._log,
        )
        try:
            supervisor.run()
        except LauncherError:
            supervisor.abort()
            self._discard_launcher(launcher)
        finally:
            self._log.close()
            lease.close()
        self.amortized_at = supervisor.amortized_at
        if supervisor.account_fault and not supervisor.node_fault:
            self.account_rejection = f"{supervisor.account_fault} (as {account.name})"
        return supervisor.node_fault

    def _reject_account(self, claim: Claim, reason: str, record_attempt: RecordAttempt) -> None:
        self.release()
        self.account_rejection = reason
        if claim.kind == "release":
            # A node release cannot move to another node.
            record_attempt(
                AttemptRecord(0, claim.numbers[0], "launch", message=f"the node {reason}"), None, True
            )

    def _load_step(self, claim: Claim) -> tuple[Account, SchedulingOptions]:
        """Resolve the account again for each step, so that a change to the user's groups takes effect."""
        if not self._step or self._step[0] != (claim.job, claim.spec):
            if not claim.account:
                raise AccountError("cannot run a job that has no uid")
            account = resolve_account(self._connection, *claim.account)
            packed_spec = claim.packed_spec or blobs.fetch_blob(self._connection, claim.spec)
            self._step = (
                (claim.job, claim.spec),
                account,
                specs.unpack_step(self._connection, packed_spec).terms,
            )
        _, account, scheduling = self._step
        return account, apply_claim(scheduling, claim, self._site.registration.mem)

    def _get_launcher(self, account: Account) -> LauncherProcess:
        if self._active and self._active.account != account:
            self._release_active()
        launcher = self._launchers.get(account.uid)
        if launcher and (launcher.account != account or launcher.has_exited()):
            self._discard_launcher(launcher)
        if account.uid not in self._launchers:
            if len(self._launchers) >= _MAX_LAUNCHERS:
                self._discard_launcher(next(iter(self._launchers.values())))
            directory = Path(_choose_parent_directory(), f"farm-{os.urandom(8).hex()}")
            self._launchers[account.uid] = LauncherProcess(
                account, directory, self._site, self._directory, self._signals.descriptor
            )
        # The least recently used launcher comes first.
        self._active = self._launchers[account.uid] = self._launchers.pop(account.uid)
        return self._active

    def _discard_launcher(self, launcher: LauncherProcess) -> None:
        """Stop a launcher and delete its files."""
        del self._launchers[launcher.account.uid]
        if launcher is self._active:
            self._active = None
        launcher.close()
        processes.kill_descendants()
        if launcher.record.exists():
            remove_launcher_files(launcher.record, self._site)

    def _release_active(self) -> None:
        """Have the last claim's launcher kill its interpreter and delete its inputs."""
        launcher, self._active, self.amortized_at = self._active, None, None
        if not (launcher and launcher.is_waiting):
            return
        launcher.is_waiting = False
        launcher.send(None)
        deadline = clock() + _RELEASE_TIMEOUT_SECONDS
        with suppress(EOFError):
            while not launcher.is_waiting and (remaining := deadline - clock()) > 0:
                processes.send_signals([launcher.pid], signal.SIGCONT)
                launcher.is_waiting = bool(launcher.receive(remaining)[0])
        if not launcher.is_waiting:
            launcher.kill()
            self._discard_launcher(launcher)

    def release(self) -> None:
        """Release what consecutive claims share. The launchers stay, for their users' next tasks."""
        self._release_active()
        self._step = None

    def close(self) -> None:
        """Stop all launchers."""
        for launcher in list(self._launchers.values()):
            self._discard_launcher(launcher)
