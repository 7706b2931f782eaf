"""The agent process: send heartbeats, handle control messages, recover claims and stop the node."""

import logging
import math
import os
import select
import shutil
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from farm.errors import FarmError, RefusedError, UnreachableError
from farm.model.node import SHIP_TIMEOUT
from farm.store import jobs, logs, nodes
from farm.store.connection import StoreIdentityError
from farm.store.nodes import HeartbeatResponse
from farm.store.schema.control import ReadMessage
from farm.wakeup import create_signal_pipe
from workers import processes, recovery
from workers.account_checker import AccountChecker
from workers.accounts import read_block_as
from workers.node import Node
from workers.node_scripts import HealthChecker
from workers.shipper import Shipper

log = logging.getLogger(__name__)

_RECOVERY_SECONDS = 5
# After a signal or at the end of --lifetime, whoever started the node is about to kill it.
_EVICTED_SHIP_TIMEOUT = 20
_FLUSH_POLL_SECONDS = 0.2


def main(node: Node) -> int:
    """Run the agent until the node is stopped or removed. Return the node's exit status."""
    processes.die_with_parent(node.registration.pid)
    try:
        is_shipped = Agent(node).run()
    except StoreIdentityError:
        log.error("the store was wiped or replaced; start this node again to join the new one")
        return UnreachableError.exit_code
    except RefusedError as error:
        log.error("%s", error)
        return error.exit_code
    return 0 if is_shipped else UnreachableError.exit_code


class Agent:
    """Send a heartbeat about once a second, and immediately on SIGURG."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._connection = node.connect()
        self._interval = 1.0
        self._last_response: HeartbeatResponse | None = None
        self._consuming = False
        self._recover_at = 0.0
        self._idle_since = time.monotonic()
        self._evicted = False
        self._account_checker = AccountChecker(node)
        self._health_checker = HealthChecker(node)
        self._shipper = Shipper(node)

    def run(self) -> bool:
        """Run until the node has stopped. Return False if it has output that the head should have."""
        self._send_heartbeats()
        while not self._wait_for_shipping():
            pass
        if not (is_shipped := self._shipper.flush(0)):
            log.error(
                "exiting with output that only %s has (%s); start this node again to ship it",
                self._node.registration.logs,
                self._shipper.error or "the head is too slow",
            )
        return is_shipped

    def _wait_for_shipping(self) -> bool:
        """Wait briefly. Return True once all output is shipped, or the timeout for that has expired."""
        timeout = self._node.options.ship_timeout
        timeout = min(
            SHIP_TIMEOUT if timeout is None else timeout,
            _EVICTED_SHIP_TIMEOUT if self._must_stop() else math.inf,
        )
        return self._shipper.flush(_FLUSH_POLL_SECONDS) or self._shipper.stalled_seconds >= timeout

    def _send_heartbeats(self) -> None:
        signal_pipe = create_signal_pipe(signal.SIGURG)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        threading.Thread(target=self._handle_control_messages, daemon=True).start()
        self._shipper.start()
        reachable = True
        while True:
            try:
                if not self._send_heartbeat():
                    return
                if not reachable:
                    log.info("the store is reachable again")
                reachable = True
            except UnreachableError as error:
                if reachable:
                    log.warning("%s", error)
                reachable = False
                if self._must_stop():
                    return
            self._wait_for_wakeup(signal_pipe, self._interval if reachable else 0.2)

    def _wait_for_wakeup(self, signal_pipe: int, seconds: float) -> None:
        """Sleep for `seconds`, or until SIGURG arrives or the Celery worker starts consuming.

        A stopping node sleeps only briefly, so that it exits soon after its last task.
        """
        is_stopping = self._last_response and self._last_response.state == "stopping"
        deadline = time.monotonic() + (0.05 if is_stopping else seconds)
        while (remaining := deadline - time.monotonic()) > 0:
            timeout = remaining if self._consuming else min(remaining, 0.01)
            if select.select([signal_pipe], [], [], timeout)[0]:
                os.read(signal_pipe, 4096)
                self._recover_at = 0
                return
            if self._node.shared_state.consuming and not self._consuming:
                return

    def _must_stop(self) -> bool:
        node = self._node
        return node.shared_state.stopping or (
            node.expires_at is not None and time.monotonic() >= node.expires_at
        )

    def _send_heartbeat(self) -> bool:
        """Send one heartbeat and act on the response. Return False once the node has stopped."""
        node, connection, now = self._node, self._connection, time.monotonic()
        registration, shared_state = node.registration, node.shared_state
        self._consuming = shared_state.consuming
        if now >= self._recover_at:
            recovered = recovery.recover_claims(node, connection)
            self._recover_at = now + (_RECOVERY_SECONDS if recovered else 0)
        response = nodes.send_heartbeat(
            connection,
            registration,
            consuming=self._consuming,
            accepted_accounts=self._account_checker.take_accepted(),
            worker_pid=shared_state.worker_pid or None,
        )
        if response is None:
            node.register(connection)
            self._recall_all()
            return True
        if response.state in ("stopped", "removed"):
            log.info("node %s has been %s", registration.name, response.state)
            return False
        self._apply_response(response)
        if shared_state.fault:
            nodes.set_node_state(
                connection,
                registration.name,
                "drain",
                shared_state.fault.decode(),
                time.monotonic() - shared_state.fault_at,
            )
            shared_state.fault = b""
        if response.claims:
            self._idle_since = now
            self._shipper.cancel_flush()
        idle_for = now - max(self._idle_since, shared_state.last_claim_at)
        if self._must_stop() and not self._evicted:
            nodes.set_node_state(connection, registration.name, "evict")
            self._evicted = True
        elif response.state == "stopping" and (response.idle or not (response.claims or self._consuming)):
            # Until then the node is `stopping`, and serves the output that the head does not have.
            if not self._wait_for_shipping():
                return True
            nodes.set_node_state(connection, registration.name, "leave")
            log.info("node %s has stopped", registration.name)
            return False
        elif (
            response.state == "up"
            and node.options.idle_exit is not None
            and idle_for >= node.options.idle_exit
        ):
            nodes.set_node_state(connection, registration.name, "stop")
        return True

    def _apply_response(self, response: HeartbeatResponse) -> None:
        last, self._last_response = self._last_response, response
        # Each heartbeat processes part of the store's deferred work, so send the next at once if any is left.
        self._interval = 0 if response.backlog else min(1.0, response.lease / 8)
        self._health_checker.poll(response.health_check)
        if response.restart_requested:
            os.kill(self._node.registration.pid, signal.SIGUSR1)
        self._account_checker.check_accounts(response.rejected_accounts)
        for runner in response.recalled:
            self._recall_runner(runner)
        if last and response.sequence < last.sequence:
            log.warning("the store has been rolled back")
            self._node.register(self._connection)
            self._recall_all()
        if last is None or response.queues != last.queues:
            self._node.write_queues(response.queues)
        if response.purge_count and (last is None or response.purge_count != last.purge_count):
            threading.Thread(target=self._delete_purged_logs, daemon=True).start()

    def _recall_runner(self, runner: str) -> None:
        # SIGURG is ignored by default, so it is harmless to an unrelated process that has reused the pid.
        with suppress(OSError, ValueError):
            os.kill(int((self._node.runners_directory / runner / "pid").read_text()), signal.SIGURG)

    def _recall_all(self) -> None:
        for runner in os.listdir(self._node.runners_directory):
            self._recall_runner(runner)

    def _handle_control_messages(self) -> None:
        """Handle control messages. They only reduce latency: the next heartbeat response repeats them."""
        connection = self._node.connect()
        while True:
            with suppress(FarmError):
                for message in nodes.subscribe_control_messages(connection, self._node.registration.name):
                    if message["type"] == "recall":
                        self._recall_runner(message["runner"])
                    elif message["type"] == "missed":
                        # The store may have been rolled back, which drops running claims.
                        self._recall_all()
                    elif message["type"] == "read":
                        threading.Thread(target=self._serve_log_request, args=(message,), daemon=True).start()
                    else:
                        os.kill(os.getpid(), signal.SIGURG)
            time.sleep(0.2)

    def _serve_log_request(self, message: ReadMessage) -> None:
        registration, account = self._node.registration, message.get("account")
        is_own_log = not account and os.path.normpath(message["path"]).startswith(f"{registration.logs}/")
        with suppress(FarmError):
            if is_own_log or not registration.switches_user:
                logs.serve_read_request(self._connection, message)
            else:
                read_block = partial(read_block_as, self._connection, account)
                logs.serve_read_request(self._connection, message, read_block)

    def _delete_purged_logs(self) -> None:
        directory = Path(self._node.registration.logs)
        with suppress(FarmError, OSError):
            ids = [int(name) for name in os.listdir(directory) if name.isdigit()]
            for job in jobs.find_purged_jobs(self._connection, ids):
                shutil.rmtree(directory / str(job), ignore_errors=True)
