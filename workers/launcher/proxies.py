"""In a launcher: stand-ins for the objects that stay in its runner, and the channel that they call it on.

Requests are MessagePack, which the privileged runner can safely decode. The runner's replies are pickles.
"""

import pickle
import signal
import socket
from typing import Any

import msgpack

from farm.store.claims import Claim
from farm.wakeup import create_signal_pipe
from workers.clock import clock
from workers.runner.lease import get_offset
from workers.runner.watchdog import RunningTask, WatchdogReport


class RunnerChannel:
    """The launcher's blocking end of the socket to its runner."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._replies = connection, open(connection.fileno(), "rb", closefd=False)  # noqa: SIM115
        self._pack = msgpack.Packer(unicode_errors="surrogateescape").pack
        self._unsent: list[bytes] = []

    def notify(self, name: str, *arguments: object) -> None:
        """Queue a request that has no reply. It is sent with the next call, which saves a context switch."""
        self._unsent.append(self._pack((name, False, arguments)))

    def call(self, name: str, *arguments: object) -> Any:
        """Send a request, and return its result or raise its exception."""
        self._unsent.append(self._pack((name, True, arguments)))
        requests, self._unsent = b"".join(self._unsent), []
        try:
            self._connection.sendall(requests)
        except ConnectionError:
            raise SystemExit from None
        reply = self.receive()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def receive(self) -> Any:
        """Return the runner's next message. Exit if the runner has closed the socket."""
        try:
            return pickle.load(self._replies)
        except EOFError, ConnectionError:
            raise SystemExit from None


class NodeProxy:
    """Stands in for the runner's StoreConnection, SignalFlags, SharedState and OutputLog."""

    def __init__(self, channel: RunnerChannel) -> None:
        self._channel = channel
        self.recalled = False
        # Only a SIGTERM to the runner stops work, since any task can send one to the launcher.
        self.descriptor = create_signal_pipe(signal.SIGCHLD, signal.SIGURG, signal.SIGTERM)
        signal.signal(signal.SIGURG, lambda *_: setattr(self, "recalled", True))

    @property
    def terminating(self) -> bool:
        """Whether the runner has received SIGTERM."""
        return bool(self._channel.call("is_terminating"))

    @property
    def stopping(self) -> bool:
        """Whether the node is stopping."""
        return bool(self._channel.call("is_stopping"))

    def execute_command(self, *arguments: object) -> Any:
        """Have the runner execute a Redis command that the current claim needs."""
        return self._channel.call("execute_command", *arguments)

    def append(self, job: int, serial: int, ordinal: int, stream: int, data: bytes) -> Any:
        """Have the runner append a frame to the log of the current claim."""
        return self._channel.call("append_to_log", ordinal, stream, data)

    def close(self) -> None:
        """Do nothing, because the runner closes the log when the claim ends."""


class LeaseProxy:
    """Stands in for the runner's Lease."""

    def __init__(
        self,
        channel: RunnerChannel,
        claim: Claim,
        claimed_at: float,
        batch_deadline: float,
        expires_at: float,
    ) -> None:
        self.claim, self.batch_deadline = claim, batch_deadline
        self._channel, self._claimed_at, self._expires_at = channel, claimed_at, expires_at

    def get_offset(self, timestamp: float) -> int:
        """Convert `timestamp` to microseconds since the claim."""
        return get_offset(timestamp, self._claimed_at)

    def may_start(self, ordinal: int) -> bool:
        """Request permission to start a task. The runner has spooled all earlier reports when it replies."""
        return bool(self._channel.call("may_start", ordinal))

    def confirm(self, ordinal: int) -> bool:
        """Return True if the lease is still valid."""
        return clock() < self._expires_at or bool(self._channel.call("confirm_lease", ordinal))

    def close(self) -> None:
        """Do nothing, because the runner closes the lease when the claim ends."""


class WatchdogProxy:
    """Stands in for a Watchdog, which the runner creates and polls."""

    def __init__(self, channel: RunnerChannel, task: RunningTask) -> None:
        self._channel = channel
        self._exited = self._output_failed = False
        channel.call("supervise", task.ordinal, task.pid, task.started)

    def poll(self, now: float, signals: object) -> float:
        """Return the latest time for the next call."""
        return now + 1

    def record_command_exit(self, now: float) -> None:
        """Report, once, that the command has exited."""
        if not self._exited:
            self._exited = True
            self._channel.call("record_command_exit", now)

    def record_output_failure(self, now: float) -> None:
        """Report, once, that the task's output cannot be written."""
        if not self._output_failed:
            self._output_failed = True
            self._channel.call("record_output_failure", now)

    def terminate_at(self, deadline: float) -> None:
        """Have all remaining processes terminated at `deadline`."""
        self._channel.call("terminate_at", deadline)

    def report_progress(self, now: float, reaped_cpu_seconds: float, result: bytes | None) -> None:
        """Have the task's usage sampled and reported with `result`."""
        self._channel.call("report_progress", now, reaped_cpu_seconds, result)

    def check_memory(self, now: float) -> None:
        """Have the task's memory sampled."""
        self._channel.call("check_memory", now)

    def get_report(self) -> WatchdogReport:
        """Return what the runner's watchdog has decided and measured so far."""
        report: WatchdogReport = self._channel.call("get_watchdog_report")
        return report
