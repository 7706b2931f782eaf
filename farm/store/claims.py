"""A runner's requests: commit attempts, claim tasks and renew the lease."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from farm.store.attempts import Report
from farm.store.schema import functions
lazy from farm.store import nodes
lazy from farm.store.connection import StoreConnection
lazy from farm.store.schema.records import ClaimRecord, ClaimScripts, TaskSignal

type _Connection = StoreConnection
"""A dataclass evaluates its annotations, and the alias keeps that from importing redis-py in a launcher."""


class DispatchMessage(NamedTuple):
    """The Celery task's arguments: its queue, the step it was sent for, and how often it was forwarded."""

    queue: str
    step: str
    hops: int


class Claim(NamedTuple):
    """The right to run some tasks of one step in sequence, or a job's node prepare or node release."""

    serial: int
    kind: str
    job: int
    spec: str
    ordinals: list[int]
    numbers: list[int]
    cpus: int
    gpus: list[str]
    lease: float = 0
    claimed_at: int = 0
    replied_at: int = 0
    """The times of the claim and of the reply that delivered it, in microseconds on the store's clock."""
    idle: str | None = None
    """`stay` or `leave`, for a claim that has no task and only holds resources for a running interpreter."""
    calls: bool = False
    packed_spec: bytes | None = None
    """The blob that `spec` names, if the reply included it."""
    account: tuple[str, int] | None = None
    """The name and uid of the job's owner, on a shared farm."""
    node_scripts: ClaimScripts | None = None
    limits: tuple[int, int] | None = None
    """The memory and the milliseconds that replace the step's limits if it escalates. Zero is unlimited."""


class TaskProgress(NamedTuple):
    """What a running task has used so far, and its latest result. `cpu` is in microseconds."""

    cpu: int
    max_rss_kib: int
    result: bytes | None


class Renewal(NamedTuple):
    """The store's reply to a renewal. Durations are in seconds."""

    decision: str
    lease: float
    signals: list[TaskSignal]
    """Every signal that has been requested for the claim so far."""
    wait_remaining: float
    """How long the task still counts as waiting for other jobs."""
    time_limit: float
    """The task's extended time limit, or 0."""


def _parse_claim(
    record: ClaimRecord, lease: float = 0, replied_at: int = 0, packed_spec: bytes | None = None
) -> Claim:
    limits = record.get("limits")
    return Claim(
        serial=record["serial"],
        kind=record["kind"],
        job=record["job"],
        spec=record["spec"],
        ordinals=record["ordinals"],
        numbers=record.get("attempt_numbers") or [1] * len(record["ordinals"]),
        cpus=dict(record["resources"]).get("cpus", 1),
        gpus=record.get("gpus", []),
        lease=lease,
        claimed_at=record["claimed_at"],
        replied_at=replied_at,
        idle=record.get("idle_action"),
        calls="is_calls" in record,
        packed_spec=packed_spec,
        node_scripts=record.get("node_scripts"),
        limits=(limits.get("mem", 0), limits.get("time_limit", 0)) if limits else None,
    )


@dataclass(frozen=True)
class Claimant:
    """A runner's identity in the store. All its requests are idempotent."""

    connection: _Connection
    node: str
    runner: str
    instance: str | None = None

    def commit_and_claim(
        self,
        close_serial: int | None = None,
        reports: Sequence[Report] = (),
        *,
        serial: int,
        claim_next: bool = False,
        dispatch_message: DispatchMessage | None = None,
        task_duration: int | None = None,
        batch_window: int = 0,
        log_offsets: Mapping[str, int] | None = None,
        drain_reason: str | None = None,
        interpreter_age: str | None = None,
        account_rejection: str | None = None,
    ) -> Claim | None:
        """Close the claim `close_serial` and, if `claim_next`, open the claim `serial`.

        The closed claim's tasks that have no report are queued again. `commit_and_claim.lua` describes the
        other arguments.
        """
        reply, spec = functions.COMMIT_AND_CLAIM.call_with_blobs(
            self.connection,
            {
                "node": self.node,
                "runner": self.runner,
                "instance": self.instance,
                "close_serial": close_serial,
                "reports": reports,
                "serial": serial,
                "claim_next": claim_next,
                "dispatch_message": dispatch_message,
                "task_duration": task_duration,
                "batch_window": batch_window,
                "log_offsets": log_offsets or {},
                "drain_reason": drain_reason,
                "interpreter_age": interpreter_age,
                "account_rejection": account_rejection,
            },
        )
        if not (record := reply.get("claim")):
            return None
        claim = _parse_claim(record, reply["lease"] / 1000, reply["now"], *spec)
        return claim._replace(account=(reply["owner"], reply["uid"])) if "uid" in reply else claim

    def renew_lease(
        self,
        serial: int,
        current: int,
        reports: Sequence[Report] = (),
        task_duration: int | None = None,
        *,
        idle: bool = False,
        progress: TaskProgress | None = None,
    ) -> Renewal:
        """Commit `reports`, extend the lease of the task `current`, and release the claim's other tasks.

        A task that is `idle` while it waits for other jobs lends them its CPUs.
        """
        reply = functions.RENEW_LEASE.call(
            self.connection,
            {
                "node": self.node,
                "runner": self.runner,
                "serial": serial,
                "current_ordinal": current,
                "reports": reports,
                "task_duration": task_duration,
                "idle": idle,
                "progress": progress,
            },
        )
        lease, wait_remaining = reply.get("lease", 0) / 1000, reply.get("wait_remaining", 0) / 1000
        return Renewal(
            reply["decision"],
            lease,
            list(reply.get("signals", ())),
            wait_remaining,
            reply.get("time_limit", 0) / 1000,
        )


def read_store_time(connection: StoreConnection) -> float:
    """Return the store's wall clock, in seconds."""
    seconds, microseconds = connection.execute_command("TIME")
    return float(seconds + microseconds / 1e6)


def read_node_claims(connection: StoreConnection, node: str, instance: str | None = None) -> dict[str, Claim]:
    """Return a node's claims by runner, including expired ones, unless another `instance` has its name."""
    return {
        claim["runner"]: _parse_claim(claim)
        for node_record in nodes.read_node_records(connection, node)
        if instance in (None, node_record["instance"])
        for claim in node_record["claims"]
    }
