"""A node's main process, which forks all the others and adopts the processes of dead runners.

It has one thread and never connects to the store, so it can always fork safely and never blocks. Children
inherit its imported modules, so they start quickly.
"""

import gc
import logging
import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from farm.errors import RefusedError
from farm.wakeup import create_signal_pipe
from workers import agent, claim_loop, processes, recovery
from workers.node import Node, try_lock
from workers.state_directory import is_directory_deleted
lazy from workers import celery_app

log = logging.getLogger(__name__)

_MIN_IDLE_RUNNERS = 2
_IDLE_TIMEOUT_SECONDS = 10
_RESTART_SECONDS = 0.5
_MAX_FAILED_STARTS = 3
_CHECK_INTERVAL_SECONDS = 0.25
_KILL_TIMEOUT = 10
_SIGNALS = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass
class _Runner:
    name: str
    pid: int
    channel: socket.socket
    lock: int
    idle_since: float = 0


class Supervisor:
    """Pass dispatch messages to runners, restart the Celery worker and the agent, and kill orphans."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._runners: dict[int, _Runner] = {}
        self._by_channel: dict[int, _Runner] = {}
        self._idle: list[_Runner] = []
        self._orphaned_locks: list[int] = []
        # The runners of a previous node process are not children of this one, so they must be polled.
        self._previous_runners = os.listdir(node.runners_directory)
        # After `farm node restart` they are children, but must not be mistaken for orphans.
        self._inherited_children = set(processes.list_children(os.getpid()))
        self.must_restart = False
        """Whether the caller of `run` must execute the node again in this process."""
        self._agent_pid = self._worker_pid = 0
        self._restart_at = self._check_at = 0.0
        self._starts_left: float = _MAX_FAILED_STARTS
        self._status: int | None = None
        self._poller = select.poll()
        self._inbox, self._outbox = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)

    def run(self) -> int:
        """Run the event loop until the node stops, and return the exit status."""
        self._reset_process_state()
        signal_pipe = create_signal_pipe(*_SIGNALS)
        for descriptor in (signal_pipe, self._inbox.fileno()):
            self._poller.register(descriptor, select.POLLIN)
        registration = self._node.registration
        log.info("node %s: %d slots, pid %d", registration.name, registration.slots, registration.pid)
        while self._status is None:
            if is_directory_deleted(self._node):
                self._abort_node()
            self._maintain_children()
            for descriptor, _ in self._poller.poll(20 if self._orphaned_locks else 500):
                if descriptor == signal_pipe:
                    self._on_signals(os.read(signal_pipe, 4096))
                elif descriptor == self._inbox.fileno():
                    self._forward_message()
                elif descriptor in self._by_channel:
                    self._on_runner_message(self._by_channel[descriptor])
        self._shut_down()
        return self._status

    def _abort_node(self) -> NoReturn:
        """Kill every descendant and exit. Without the spools and logs, no task can be reported."""
        log.error("the state directory %s was deleted; killing all tasks", self._node.directory)
        deadline = time.monotonic() + _KILL_TIMEOUT
        while (pids := processes.list_descendants()) and time.monotonic() < deadline:
            processes.send_signals(pids, signal.SIGKILL)
            time.sleep(0.01)
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        raise SystemExit(RefusedError.exit_code)

    def _reset_process_state(self) -> None:
        """Reset the directory, stdin, signal settings and Celery variables, so that no task inherits them."""
        os.chdir("/")
        with open(os.devnull) as null_device:
            os.dup2(null_device.fileno(), 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for number in signal.valid_signals():
            if signal.getsignal(number) == signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        for name in [name for name in os.environ if name.startswith("CELERY_")]:
            del os.environ[name]
        processes.become_subreaper()
        processes.set_process_name("farm-node")
        gc.collect()
        gc.freeze()

    def _fork_child(self, name: str, main: Callable[[], int], *keep_descriptors: int) -> int:
        # Signals stay blocked until the child has its own handlers, so none is lost or reaches the parent's.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            pid = os.fork()
            if pid == 0:
                signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # Only the supervisor restarts on it.
                _run_child(name, main, keep_descriptors)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
        return pid

    def _maintain_children(self) -> None:
        node, now = self._node, time.monotonic()
        if node.shared_state.consumer_seen_at:
            self._starts_left = math.inf
        if not (self._agent_pid and self._worker_pid) and now >= self._restart_at:
            self._restart_at = now + _RESTART_SECONDS
            with suppress(OSError):
                self._worker_pid = self._worker_pid or self._fork_child(
                    "farm-celery", self._run_celery_worker, self._outbox.fileno()
                )
                self._agent_pid = self._agent_pid or self._fork_child("farm-agent", lambda: agent.main(node))
                while len(self._runners) < min(_MIN_IDLE_RUNNERS, node.registration.slots):
                    self._idle.append(self._start_runner())
            node.shared_state.worker_pid = self._worker_pid
        while len(self._idle) > _MIN_IDLE_RUNNERS and now - self._idle[0].idle_since > _IDLE_TIMEOUT_SECONDS:
            self._retire_runner(self._idle[0])
        if self._orphaned_locks:
            self._kill_orphans()
        if self._previous_runners and now >= self._check_at:
            self._previous_runners = recovery.check_previous_runners(node, self._previous_runners)
            self._check_at = now + _CHECK_INTERVAL_SECONDS

    def _run_celery_worker(self) -> int:
        processes.die_with_parent(self._node.registration.pid)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        return celery_app.main(self._node, self._outbox)

    def _start_runner(self) -> _Runner:
        name = os.urandom(5).hex()
        directory = self._node.runners_directory / name
        # Lock the directory before renaming it into place, or the agent would consider the runner dead.
        temporary_directory = self._node.directory / f"runner-{name}"
        temporary_directory.mkdir()
        lock = try_lock(temporary_directory)
        assert lock is not None
        parent_socket, child_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with child_socket:
            try:
                temporary_directory.rename(directory)
                pid = self._fork_child(
                    "farm-runner",
                    lambda: claim_loop.main(self._node, name, child_socket),
                    child_socket.fileno(),
                    lock,
                )
            except OSError:
                parent_socket.close()
                os.close(lock)
                raise
        runner = _Runner(name, pid, parent_socket, lock)
        self._runners[pid] = self._by_channel[parent_socket.fileno()] = runner
        self._poller.register(parent_socket, select.POLLIN)
        return runner

    def _forward_message(self) -> None:
        """Forward a dispatch message to a runner, with the pipe whose closing ends the Celery task."""
        dispatch_message, pipes, _, _ = socket.recv_fds(self._inbox, 4096, 1)
        try:
            runner = self._idle.pop() if self._idle else self._start_runner()
            socket.send_fds(runner.channel, [dispatch_message], pipes)
        except ConnectionError:
            pass  # The runner has just died. The next heartbeat causes a new dispatch message.
        except OSError as error:
            self._node.shared_state.report_fault(f"cannot start a runner: {error.strerror}")
        finally:
            for pipe in pipes:
                os.close(pipe)

    def _on_runner_message(self, runner: _Runner) -> None:
        """Mark `runner` as idle when it sends a byte, or retire it when its socket has closed."""
        with suppress(ConnectionError):
            if runner.channel.recv(1):
                runner.idle_since = time.monotonic()
                self._idle.append(runner)
                return
        self._retire_runner(runner)

    def _retire_runner(self, runner: _Runner) -> None:
        """Close the socket to `runner`, which makes it exit once it has no more claims."""
        if self._by_channel.pop(runner.channel.fileno(), None):
            self._poller.unregister(runner.channel)
            runner.channel.close()
        if runner in self._idle:
            self._idle.remove(runner)

    def _on_signals(self, numbers: bytes) -> None:
        if signal.SIGUSR2 in numbers:
            log.info("exiting for a restart; running tasks continue")
            self._status = 0
        elif signal.SIGTERM in numbers or signal.SIGINT in numbers:
            log.info("stopping; running tasks are requeued")
            self._node.shared_state.stopping = True
            busy = [pid for pid, runner in self._runners.items() if runner not in self._idle]
            processes.send_signals(busy, signal.SIGTERM)
            self._wake_agent()
        elif signal.SIGUSR1 in numbers and not self._node.shared_state.stopping:
            log.info("restarting; running tasks continue")
            self._status, self.must_restart = 0, True
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                self._on_child(*reaped)

    def _wake_agent(self) -> None:
        processes.send_signals([self._agent_pid] if self._agent_pid else [], signal.SIGURG)

    def _on_child(self, pid: int, status: int) -> None:
        stopped = os.WIFSTOPPED(status)
        if not stopped:
            self._inherited_children.discard(pid)
        if pid == self._worker_pid:
            self._node.shared_state.consumer_seen_at = 0
            self._wake_agent()
            if not stopped:
                log.warning("the Celery worker ended (%d); restarting it", os.waitstatus_to_exitcode(status))
                self._worker_pid = self._node.shared_state.worker_pid = 0
                self._starts_left -= os.WIFEXITED(status)
                if self._starts_left <= 0:
                    log.error("the Celery worker cannot start: see the errors above")
                    self._status = RefusedError.exit_code
        elif stopped:
            # A stopped runner could neither enforce limits nor suspend its task when the lease expires.
            processes.send_signals([pid] if pid in self._runners else [], signal.SIGCONT)
        elif pid == self._agent_pid:
            self._agent_pid = 0
            # Status 1 is a crash, so the agent is restarted. Any other status stops the node.
            if os.WIFEXITED(status) and os.WEXITSTATUS(status) != 1:
                self._status = os.WEXITSTATUS(status)
        elif runner := self._runners.pop(pid, None):
            self._retire_runner(runner)
            if status:
                recovery.save_exit_status(self._node, runner.name, status)
                self._orphaned_locks.append(runner.lock)
            else:
                os.close(runner.lock)

    def _kill_orphans(self) -> None:
        """Kill the orphans of dead runners, then release those runners' locks so that recovery can begin."""
        known = {self._agent_pid, self._worker_pid, *self._runners, *self._inherited_children}
        if orphans := [pid for pid in processes.list_children(os.getpid()) if pid not in known]:
            processes.send_signals(processes.list_process_trees(orphans), signal.SIGKILL)
            return
        while self._orphaned_locks:
            os.close(self._orphaned_locks.pop())
        self._wake_agent()

    def _shut_down(self) -> None:
        services = [pid for pid in (self._agent_pid, self._worker_pid) if pid]
        processes.send_signals(services, signal.SIGKILL)
        restarting = bool(self._agent_pid) and not self._node.shared_state.stopping
        awaited = self._idle if restarting else self._runners.values()
        pids = [*services, *(runner.pid for runner in awaited)]
        self._node.shared_state.consumer_seen_at = 0
        for runner in self._runners.values():
            self._retire_runner(runner)
        if not restarting:
            self._node.shared_state.stopping = True
            processes.send_signals(self._runners, signal.SIGTERM)
        for pid in pids:
            os.waitpid(pid, 0)


def _run_child(name: str, main: Callable[[], int], keep_descriptors: tuple[int, ...]) -> None:
    """Run `main` in a forked child that keeps only stdio and `keep_descriptors` open, and then exit."""
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        os.setsid()
        processes.set_process_name(name)
        low = 3
        for descriptor in (*sorted(keep_descriptors), os.sysconf("SC_OPEN_MAX")):
            os.closerange(low, descriptor)
            low = descriptor + 1
        status = main()
    except BaseException:
        log.exception("%s failed", name)
    finally:
        os._exit(status)
