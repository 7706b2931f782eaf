"""Inject concurrent faults. Each one repairs only what would need an operator."""

import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

import redis

from farm.embedded import lifecycle
from farm.endpoint.address import CELERY_PREFIX
from tests.chaos.testbed import CLIENT_ADDRESS, LEASE_SECONDS, list_task_processes, run_command
from tests.support.cluster import is_alive
from tests.support.namespaces import fill_disk
from workers import processes

FAULT_WEIGHTS = {
    "kill-runner": 20,
    "kill-worker": 6,
    "kill-agent": 4,
    "kill-supervisor": 3,
    "kill-machine": 2,
    "kill-store": 3,
    "stop-process": 12,
    "stop-store": 1,
    "stop-submitter": 3,
    "partition": 8,
    "drop-replies": 12,
    "drop-dispatch-message": 14,
    "duplicate-dispatch-message": 10,
    "fill-node-disk": 3,
    "fill-store-disk": 1,
}
"""The relative frequency of each fault. A name is that of a FaultInjector method, with hyphens."""


class FaultInjector:
    """Each fault method returns True if it found a target. Only those injections are counted."""

    def __init__(self, testbed, submitter, seed, kinds):
        self.injected_counts = Counter()
        self.killed_runners = set()
        self._testbed, self._kinds, self._random = testbed, kinds, random.Random(f"faults {seed}")
        self._pool, self._futures = ThreadPoolExecutor(64), []
        self._locks = defaultdict(threading.Lock)
        self._submitter, self._dispatch_message = submitter, None

    def inject_random_fault(self):
        kind = self._random.choices(self._kinds, [FAULT_WEIGHTS[kind] for kind in self._kinds])[0]
        node, rng = self._random.choice(self._testbed.nodes), random.Random(self._random.random())
        self._futures.append(self._pool.submit(self._inject, kind, node, rng))

    def finish(self):
        for fault in self._futures:
            fault.result()

    def _inject(self, kind, node, rng):
        lock = self._locks[kind, None if "store" in kind or "submitter" in kind else node.name]
        if lock.acquire(blocking=False):
            try:
                started_at = time.time()
                if getattr(self, kind.replace("-", "_"))(node, rng):
                    self.injected_counts.update([kind])
                    self._testbed.append_to_log(
                        f"fault {kind} {node.name} {started_at:.3f} {time.time():.3f}"
                    )
            finally:
                lock.release()

    def kill_runner(self, node, rng):
        with node.supervision_lock:
            runners = node.find_runners()
            if not runners:
                return False
            pid = rng.choice([pid for pid in runners if list_task_processes(pid)] or list(runners))
            self.killed_runners.add(runners[pid])
            process_tree = processes.list_process_trees([pid])
            processes.send_signals([pid], signal.SIGKILL)
            deadline = time.monotonic() + LEASE_SECONDS
            time.sleep(0.1)
            while any(map(is_alive, process_tree)) and time.monotonic() < deadline:
                time.sleep(0.05)
        return True

    def _kill_role(self, node, role):
        pids = node.find_processes(role)
        processes.send_signals(pids, signal.SIGKILL)
        return bool(pids)

    def kill_worker(self, node, rng):
        return self._kill_role(node, "celery")

    def kill_agent(self, node, rng):
        return self._kill_role(node, "agent")

    def kill_supervisor(self, node, rng):
        with node.supervision_lock:
            node.supervisor.kill()
            node.supervisor.wait()
            time.sleep(rng.uniform(0, LEASE_SECONDS))
            node.restart_until_running()
        return True

    def kill_machine(self, node, rng):
        with node.supervision_lock:
            # Stop all processes first, so that none can react to the exit of another.
            stopped = set()
            while running := set(node.list_pids()) - stopped:
                processes.send_signals(running, signal.SIGSTOP)
                stopped |= running
            self.killed_runners.update(node.find_runners().values())
            while pids := node.list_pids():
                processes.send_signals(sorted(pids), signal.SIGKILL)
            node.supervisor.wait()
            time.sleep(rng.uniform(0, 2 * LEASE_SECONDS))
            node.restart_until_running()
        return True

    def kill_store(self, node, rng):
        store = self._testbed.get_process("store")
        if not store.alive:
            return False
        store.stop(signal.SIGKILL, 10)
        self._wait_for_store()
        return True

    def _wait_for_store(self):
        while not lifecycle.is_up():
            # SIGUSR1 ends the supervisor's restart backoff, which grows with every crash.
            self._testbed.get_process("supervisor").send(signal.SIGUSR1)
            time.sleep(0.2)

    def stop_process(self, node, rng):
        role = rng.choice(["runner", "runner", "celery", "agent", "supervisor"])
        with node.supervision_lock if role in ("runner", "supervisor") else nullcontext():
            pids = [node.supervisor.pid] if role == "supervisor" else node.find_processes(role)[:1]
            processes.send_signals(pids, signal.SIGSTOP)
            time.sleep(self._choose_duration(rng))
            processes.send_signals(pids, signal.SIGCONT)
        return bool(pids)

    def stop_store(self, node, rng):
        store = self._testbed.get_process("store")
        store.send(signal.SIGSTOP)
        time.sleep(self._choose_duration(rng))
        store.send(signal.SIGCONT)
        return True

    def stop_submitter(self, node, rng):
        self._submitter.send_signal(signal.SIGSTOP)
        time.sleep(self._choose_duration(rng))
        self._submitter.send_signal(signal.SIGCONT)
        return True

    def _choose_duration(self, rng):
        """Return a duration that is as likely to be well below the lease as near or above it."""
        return rng.choice([rng.uniform(0.1, 1), rng.uniform(LEASE_SECONDS * 0.7, LEASE_SECONDS * 2.2)])

    @contextmanager
    def _add_to_firewall_set(self, name, address):
        with self._locks[name, address]:
            run_command(f"nft add element ip chaos {name} {{ {address} }}")
            yield
            run_command(f"nft delete element ip chaos {name} {{ {address} }}")

    def partition(self, node, rng):
        with self._add_to_firewall_set("partitioned", node.address):
            time.sleep(self._choose_duration(rng))
        return True

    def drop_replies(self, node, rng):
        with self._add_to_firewall_set(
            "replies_dropped", CLIENT_ADDRESS if rng.random() < 0.3 else node.address
        ):
            time.sleep(rng.uniform(0.1, 0.5))
        return True

    def _list_queue_keys(self):
        names = ["group.all", *(f"node.{node.name}" for node in self._testbed.nodes)]
        return [CELERY_PREFIX + name for name in names]

    def drop_dispatch_message(self, node, rng):
        with suppress(redis.RedisError):
            if popped := self._testbed.redis.brpop(self._list_queue_keys(), 3):
                self._dispatch_message = popped[1]
                return True
        return False

    def duplicate_dispatch_message(self, node, rng):
        """Push two copies of the last dropped message to a random queue."""
        with suppress(redis.RedisError):
            return self._dispatch_message and self._testbed.redis.lpush(
                rng.choice(self._list_queue_keys()), *[self._dispatch_message] * 2
            )
        return False

    def _fill_temporarily(self, disk, seconds):
        filler = fill_disk(disk)
        time.sleep(seconds)
        filler.unlink()
        return True

    def fill_node_disk(self, node, rng):
        return self._fill_temporarily(node.disk, rng.uniform(0.3, 2))

    def fill_store_disk(self, node, rng):
        self._fill_temporarily(self._testbed.disk, rng.uniform(2, 4))
        self._wait_for_store()
        return True
