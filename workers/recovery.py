"""Recover the claims of dead runners: kill their remaining processes, then commit their spools."""

import logging
import os
import signal
import time
from contextlib import suppress

from farm.model.states import format_signal
from farm.store import attempts, claims
from farm.store.attempts import AttemptRecord
from farm.store.claims import Claim, Claimant
from farm.store.connection import StoreConnection
from workers import processes, spool
from workers.clock import clock
from workers.launcher.process import RECORD_PREFIX, remove_launcher_files
from workers.node import Node, try_lock
from workers.runner.program import Site

log = logging.getLogger(__name__)

_RECOVERY_TIMEOUT_SECONDS = 10
# Higher than the serial of any request of the dead runner that may still be in flight.
_LAST_SERIAL = 2**40

# The tasks that version 0.1 started can outlive an upgrade.
_LEGACY_RUNNER_VARIABLE = "FARM_SHEPHERD"


def _is_dead(node: Node, runner: str) -> bool:
    with suppress(FileNotFoundError):
        lock = try_lock(node.runners_directory / runner)
        if lock is None:
            return False
        os.close(lock)
    return True


def save_exit_status(node: Node, runner: str, status: int) -> None:
    """Save the signal that killed a runner, for its attempt's message. `status` is from waitpid."""
    if os.WIFSIGNALED(status):
        with suppress(OSError):
            (node.runners_directory / runner / "signal").write_text(str(os.WTERMSIG(status)))


def _describe_exit(node: Node, runner: str) -> str:
    try:
        number = int((node.runners_directory / runner / "signal").read_text())
    except OSError, ValueError:
        return "its parent process, farm-runner, died"
    return f"its parent process, farm-runner, was killed by signal {format_signal(number)}"


def _commit_spool(node: Node, connection: StoreConnection, runner: str, claim: Claim) -> None:
    reports, complete = spool.read_spool(node.runners_directory / runner, claim.serial)
    message = _describe_exit(node, runner)
    reported = {report[0] for report in reports}
    for ordinal, number in zip(claim.ordinals, claim.numbers, strict=True):
        if ordinal not in reported:
            reports.append(attempts.build_report(AttemptRecord(ordinal, number, "lost", message=message)))
            # Tasks run in order, so only the first one without a report can have started. Python calls run
            # ahead of the spool, so any of them may have.
            if complete and not claim.calls:
                break
    log.warning("recovering a claim of job %d, whose runner died", claim.job)
    Claimant(connection, node.registration.name, runner).commit_and_claim(
        claim.serial, reports, serial=_LAST_SERIAL
    )


def _kill_leftovers(runner: str) -> bool:
    """Kill the processes that the tasks of `runner` left behind. Return True if there were any."""
    entries = {f"{name}={runner}".encode() for name in (processes.RUNNER_VARIABLE, _LEGACY_RUNNER_VARIABLE)}
    leftovers = processes.find_by_environment(entries)
    processes.send_signals(leftovers, signal.SIGKILL)
    return bool(leftovers)


def check_previous_runners(node: Node, runners: list[str]) -> list[str]:
    """Check the `runners` of a previous node process, and return those that still have processes.

    Stopped runners are resumed, and the tasks of dead ones are killed. This does not need the store.
    """
    alive = [runner for runner in runners if not _is_dead(node, runner)]
    for runner in alive:
        # The runner is not a child of this process, so waitpid does not report that it was stopped.
        with suppress(OSError, ValueError):
            os.kill(int((node.runners_directory / runner / "pid").read_text()), signal.SIGCONT)
    return [runner for runner in runners if runner in alive or _kill_leftovers(runner)]


def _recover_runners(node: Node, connection: StoreConnection, runners: set[str]) -> bool:
    dead = [runner for runner in runners if _is_dead(node, runner)]
    exited = [runner for runner in dead if not _kill_leftovers(runner)]
    # Claims are read after the runners are known to be dead, so none can be added afterwards.
    open_claims = claims.read_node_claims(connection, node.registration.name) if exited else {}
    for runner in exited:
        for record in list((node.runners_directory / runner).glob(f"{RECORD_PREFIX}*")):
            remove_launcher_files(record, Site.from_node(node, runner))
        if runner in open_claims:
            _commit_spool(node, connection, runner, open_claims[runner])
        node.remove_runner_directory(runner)
    return exited == dead


def recover_claims(node: Node, connection: StoreConnection) -> bool:
    """Recover every claim whose runner is dead. Return False while killed processes have yet to exit."""
    open_claims = claims.read_node_claims(connection, node.registration.name, node.registration.instance)
    return _recover_runners(node, connection, {*open_claims, *os.listdir(node.runners_directory)})


def recover_and_register(node: Node) -> None:
    """Recover the claims of the node's previous run, and then register the node with the store."""
    connection = node.connect(retry_timeout=_RECOVERY_TIMEOUT_SECONDS)
    deadline = time.monotonic() + _RECOVERY_TIMEOUT_SECONDS
    # If a process survives SIGKILL until the deadline, its claim stays open and the agent retries.
    while (
        not _recover_runners(node, connection, set(os.listdir(node.runners_directory)))
        and time.monotonic() < deadline
    ):
        time.sleep(0.02)
    sent = clock()
    node.shared_state.update_skew(claims.read_store_time(connection), sent, clock())
    node.register(connection)
    connection.close()
