"""Run the administrator's prolog, epilog and health check. A failure is a reason to drain the node."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from farm.model.units import format_duration
from workers import processes
from workers.node import Node
from workers.runner.lease import Lease, SignalFlags
lazy from farm.store.schema.records import HealthCheck

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_POLL_SECONDS, _KILL_TIMEOUT = 0.05, 1
_MAX_MESSAGE_BYTES = 150


def _read_last_line(descriptor: int) -> str:
    size = os.fstat(descriptor).st_size
    tail = os.pread(descriptor, _MAX_MESSAGE_BYTES, max(0, size - _MAX_MESSAGE_BYTES))
    line = tail.decode(errors="ignore").strip().rpartition("\n")[2]
    return "".join(filter(str.isprintable, line))


def run_script(
    name: str,
    path: str,
    timeout: float,
    variables: Mapping[str, str],
    should_continue: Callable[[], bool] = lambda: True,
) -> str | None:
    """Run the program at `path`, and return why it failed, or None. Its process group does not outlive it.

    `should_continue` is called repeatedly. If it returns False, the script is killed, which is not a failure.
    """
    deadline = time.monotonic() + timeout
    try:
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                [path],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                env={"PATH": _PATH, **variables},
                start_new_session=True,
            )
            while process.returncode is None and time.monotonic() < deadline and should_continue():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
            status = process.returncode
            # A script that is blocked in the kernel survives SIGKILL, so this wait has a timeout too.
            with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(_KILL_TIMEOUT)
            message = _read_last_line(output.fileno())
    except OSError as error:
        return f"its {name} could not start: {error.strerror}"
    if status is None and time.monotonic() >= deadline:
        cause = f"ran longer than {format_duration(timeout)}"
    elif status:
        cause = f"exited with code {status}" if status > 0 else f"was killed by signal {-status}"
    else:
        return None
    return f"its {name} {cause}{': ' * bool(message)}{message}"


def _kill_adopted_processes(own_children: set[int]) -> None:
    """Kill the daemons that a script left, which the runner would otherwise attribute to its next task."""
    deadline = time.monotonic() + _KILL_TIMEOUT
    while (pids := set(processes.list_children(os.getpid())) - own_children) and time.monotonic() < deadline:
        processes.send_signals(pids, signal.SIGKILL)
        time.sleep(0.001)
        for pid in pids:
            os.waitpid(pid, os.WNOHANG)


def execute_with_scripts(
    node: Node, lease: Lease, signals: SignalFlags, execute: Callable[[], str | None]
) -> str | None:
    """Call `execute` between the claim's prolog and epilog. Return the first fault of the node, if any.

    The claim holds its resources throughout. The task's report is in the spool before the epilog starts.
    """
    claim, scripts = lease.claim, lease.claim.node_scripts
    assert scripts
    variables = {
        "FARM_NODE": node.registration.name,
        "FARM_JOB": str(claim.job),
        "FARM_OWNER": scripts["owner"],
        "FARM_CPUS": str(claim.cpus),
        "FARM_GPUS": ",".join(claim.gpus),
    }

    def run_claim_script(name: str, path: str | None) -> str | None:
        def should_continue() -> bool:
            return (lease.keep_alive() and not signals.terminating) or name == "epilog"

        own_children = set(processes.list_children(os.getpid()))
        fault = path and run_script(name, path, scripts["timeout"], variables, should_continue)
        _kill_adopted_processes(own_children)
        return fault

    if fault := run_claim_script("prolog", scripts.get("prolog")):
        return fault
    fault = execute()
    epilog_fault = run_claim_script("epilog", scripts.get("epilog"))
    return fault or epilog_fault


class HealthChecker:
    """Runs the health check in a thread of the agent, so that one that hangs delays no heartbeat."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._last_check: HealthCheck | None = None
        self._due_at = 0.0
        self._thread: threading.Thread | None = None

    def poll(self, check: HealthCheck | None) -> None:
        """Start `check` if it is due. It is None while the node is drained, so it runs again on resume."""
        if check != self._last_check:
            self._last_check, self._due_at = check, 0
        if check and time.monotonic() >= self._due_at and not (self._thread and self._thread.is_alive()):
            self._due_at = time.monotonic() + check["interval"]
            self._thread = threading.Thread(target=self._run_check, args=(check,), daemon=True)
            self._thread.start()

    def _run_check(self, check: HealthCheck) -> None:
        variables = {"FARM_NODE": self._node.registration.name}
        if fault := run_script("health check", check["path"], check["timeout"], variables):
            self._node.shared_state.report_fault(fault)
            self._due_at = 0
