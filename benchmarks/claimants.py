"""Simulated nodes that call the real commit script without running tasks, on one connection per node."""

import time
from dataclasses import dataclass
from typing import Any

from benchmarks.bench import require
from farm.store import attempts, nodes
from farm.store.attempts import AttemptRecord
from farm.store.connection import StoreConnection
from farm.store.nodes import NodeRegistration
from farm.store.packing import pack, unpack
from farm.store.scripts import build_library


@dataclass
class _Runner:
    slot: int
    registration: NodeRegistration
    connection: Any
    claim: Any = None


class Claimants:
    """A runner for each slot of `count` nodes. Every call commits one task and claims one."""

    def __init__(self, url: str, count: int, slots: int = 1) -> None:
        self._connection = StoreConnection(url)
        registrations = [
            NodeRegistration(f"sim{n}", "", "", 1, "", slots, 1 << 40, [], {}, []) for n in range(count)
        ]
        for registration in registrations:
            nodes.register_node(self._connection, registration, None)
        self._prefix = build_library(0).name + "_"
        pool = self._connection.redis.connection_pool
        connections = [(registration, pool.get_connection()) for registration in registrations]
        self._runners = [
            _Runner(slot, *node_connection) for slot in range(slots) for node_connection in connections
        ]
        self._serial = 0

    def close(self) -> None:
        """Close the connections."""
        self._connection.close()

    def _build_request(self, runner: _Runner) -> bytes:
        request = {
            "node": runner.registration.name,
            "runner": f"{runner.registration.name}-{runner.slot}",
            "serial": self._serial,
            "claim_next": True,
            "batch_window": 0,
            "log_offsets": {},
        }
        if claim := runner.claim:
            record = AttemptRecord(claim["ordinals"][0], 1, "succeeded", 0, None, 100, 900, 700, 2000, 0, 0)
            request |= {"close_serial": claim["serial"], "reports": [attempts.build_report(record)]}
        return pack(request)

    def _send_request(self, runner: _Runner, *, with_heartbeat: bool) -> None:
        registration, connection = runner.registration, runner.connection
        requests = [
            ("record_heartbeat", pack({"node": registration.name, "instance": registration.instance}))
        ] * with_heartbeat
        for script, request in *requests, ("commit_and_claim", self._build_request(runner)):
            connection.send_command("FCALL", self._prefix + script, 0, request, self._connection.identity)

    def _receive_response(self, runner: _Runner, *, with_heartbeat: bool) -> None:
        connection = runner.connection
        require(
            not with_heartbeat or "state" in unpack(connection.read_response()), "every heartbeat is accepted"
        )
        reply = connection.read_response()
        # A step's first claim comes with its specification.
        runner.claim = claim = dict(unpack(reply[0] if isinstance(reply, list) else reply)).get("claim")
        require(claim and len(claim["ordinals"]) == 1, "every call claims one task")

    def run_calls(self, calls: int) -> tuple[float, float]:
        """Return the calls per second and Redis's microseconds per call, including heartbeats.

        As on a real node, a runner sends its next request as soon as it has a response, and each node
        sends one heartbeat per second.
        """
        server, runners = self._connection.redis, self._runners
        rounds, next_heartbeat, with_heartbeat = max(1, calls // len(runners)), 0.0, False
        before, start_time = (
            server.info("commandstats").get("cmdstat_fcall", {"usec": 0}),
            time.perf_counter(),
        )
        for number in range(rounds + 1):
            self._serial += 1
            had_heartbeat, with_heartbeat = with_heartbeat, time.monotonic() > next_heartbeat
            next_heartbeat = time.monotonic() + 1 if with_heartbeat else next_heartbeat
            for runner in runners:
                if number > 0:
                    self._receive_response(runner, with_heartbeat=had_heartbeat and runner.slot == 0)
                if number < rounds:
                    self._send_request(runner, with_heartbeat=with_heartbeat and runner.slot == 0)
        seconds, calls = time.perf_counter() - start_time, rounds * len(runners)
        redis_microseconds = server.info("commandstats")["cmdstat_fcall"]["usec"] - before["usec"]
        return calls / seconds, redis_microseconds / calls
