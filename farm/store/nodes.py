"""Nodes in the store: registration, heartbeats, control messages and listings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from farm.errors import NotFoundError, RefusedError
from farm.model.limits import GPU_UNITS
from farm.model.records import Allocation, NodeStatus
from farm.store.packing import pack, to_datetime, unpack
from farm.store.schema import functions
from farm.store.scripts import get_channel_name
lazy from farm.endpoint.address import CELERY_PREFIX
lazy from farm.store.connection import ScriptError, StoreConnection
lazy from farm.store.schema.control import ControlMessage
lazy from farm.store.schema.messages import (
    HeartbeatRequest,
    NodeWithClaims,
    ObservedNode,
    RegisterNodeRequest,
    SetNodeStateRequest,
)
lazy from farm.store.schema.records import HealthCheck


@dataclass(frozen=True)
class NodeRegistration:
    """A node's identity and capacity. `instance` identifies its state directory, and survives restarts."""

    name: str
    instance: str
    host: str
    pid: int
    logs: str
    slots: int
    mem: int
    gpus: Sequence[str]
    resources: Mapping[str, int]
    groups: Sequence[str]
    switches_user: bool = field(default=False, kw_only=True)
    uses_cgroups: bool = field(default=False, kw_only=True)
    version: str | None = None


@dataclass(frozen=True)
class HeartbeatResponse:
    """The store's reply to a heartbeat."""

    state: str
    queues: list[str]
    claims: int
    idle: bool
    recalled: list[str]
    lease: float
    purge_count: int
    sequence: int
    backlog: bool
    rejected_accounts: list[str] = field(default_factory=list, kw_only=True)
    restart_requested: bool
    health_check: HealthCheck | None


def register_node(connection: StoreConnection, node: NodeRegistration, lifetime: float | None) -> list[str]:
    """Register a node, and return the queues that it must consume."""
    resources = {f"resource:{name}": count for name, count in node.resources.items()}
    request: RegisterNodeRequest = {
        "node": node.name,
        "instance": node.instance,
        "host": node.host,
        "pid": node.pid,
        "log_directory": node.logs,
        "capacity": {"cpus": node.slots, "mem": node.mem, "gpus": len(node.gpus)} | resources,
        "gpus": node.gpus,
        "groups": node.groups,
        "switches_user": node.switches_user,
        "uses_cgroups": node.uses_cgroups,
        "version": node.version,
        "lifetime": None if lifetime is None else round(lifetime * 1000),
    }
    try:
        return functions.REGISTER_NODE.call(connection, request)["queues"]
    except ScriptError as error:
        raise RefusedError(
            f"a node named {node.name} is already in the farm, on {error.detail}: choose another --name"
            f" or, if that one is dead, `farm node remove {node.name}`"
        ) from None


def send_heartbeat(
    connection: StoreConnection,
    node: NodeRegistration,
    *,
    consuming: bool,
    worker_pid: int | None,
    accepted_accounts: Sequence[str] = (),
) -> HeartbeatResponse | None:
    """Record a heartbeat. Return None if the store does not know this instance of the node."""
    request: HeartbeatRequest = {
        "node": node.name,
        "instance": node.instance,
        "consuming": consuming,
        "worker_pid": worker_pid,
        "accepted_accounts": accepted_accounts,
    }
    try:
        reply = functions.RECORD_HEARTBEAT.call(connection, request)
    except ScriptError:
        return None
    return HeartbeatResponse(
        state=reply["state"],
        queues=reply["queues"],
        claims=reply["claim_count"],
        idle=reply["idle"],
        recalled=list(dict(reply["recalled"])),
        lease=reply["lease"] / 1000,
        purge_count=reply["purge_count"],
        sequence=reply["sequence"],
        backlog="drains_backlog" in reply,
        rejected_accounts=list(reply.get("rejected_accounts", ())),
        restart_requested="restart_requested" in reply,
        health_check=reply.get("health_check"),
    )


def set_node_state(
    connection: StoreConnection,
    name: str,
    action: str,
    reason: str | None = None,
    age: float = 0,
    *,
    start_at: float | None = None,
    end_at: float | None = None,
) -> None:
    """Apply `drain`, `resume`, `stop` (once idle), `evict` (requeue tasks and stop), `leave` or `remove`.

    `age` is the seconds since `reason` arose. The drain is ignored if the node has been resumed since then.
    `restart` makes the node restart, and `schedule` sets its maintenance window from the timestamp `start_at`
    to `end_at`.
    """
    request: SetNodeStateRequest = {
        "name": name,
        "action": action,
        "reason": reason,
        "age": round(age * 1000),
        "start_at": round(start_at * 1000) if start_at else None,
        "end_at": round(end_at * 1000) if end_at else None,
    }
    try:
        connection.drain_work_list(functions.SET_NODE_STATE.call(connection, request))
    except ScriptError as error:
        if error.code == "node_alive":
            raise RefusedError(f"node {name} is alive: first `farm node stop {name}`") from None
        raise NotFoundError(f"there is no node named {name!r}: `farm nodes` lists them") from None


def read_node_records(connection: StoreConnection, name: str | None = None) -> list[NodeWithClaims]:
    """Return the record and claims of every node, or of the node `name`."""
    reply = functions.READ_NODES.call(connection, {"names": None if name is None else [name]})
    records = list(reply["nodes"])
    while reply["remaining"]:
        reply = functions.READ_NODES.call(connection, {"names": reply["remaining"]})
        records += reply["nodes"]
    return records


def get_node_state(node: ObservedNode) -> str:
    """Return the node's state as users see it."""
    if node["state"] in ("stopped", "removed"):
        return "stopped"
    if node["silent"]:
        return "silent"
    if node["state"] == "stopping":
        return "stopping"
    return "drained" if "drain_reason" in node else "up" if node.get("consuming") else "starting"


def _select_custom_resources(amounts: dict[str, int]) -> dict[str, int]:
    return {name.removeprefix("resource:"): count for name, count in amounts.items() if ":" in name}


def _build_status(node: NodeWithClaims) -> NodeStatus:
    used, step_names = dict(node["used"]), dict(node["step_names"])
    running = tuple(
        Allocation(
            job=claim["job"],
            step=step_names.get(claim.get("step", "")),
            ordinal=next(iter(claim["ordinals"]), None) if claim["kind"] == "task" else None,
            kind=claim["kind"],
            cpus=dict(claim["resources"]).get("cpus", 0),
            mem=dict(claim["resources"]).get("mem", 0),
            gpus=tuple(claim.get("gpus", ())),
            since=to_datetime(claim["claimed_at"] / 1000),
        )
        for claim in sorted(node["claims"], key=lambda claim: claim["claimed_at"])
        if "expired" not in claim
    )
    reserved_step, window = node.get("reserved_for"), node.get("maintenance")
    return NodeStatus(
        name=node["name"],
        state=get_node_state(node),
        reason=node.get("drain_reason"),
        host=node["host"],
        groups=tuple(sorted(set(node["groups"]) - {"all"})),
        slots=node["capacity"]["cpus"],
        used_slots=used.get("cpus", 0),
        mem=node["capacity"]["mem"],
        used_mem=used.get("mem", 0),
        gpus=tuple(node["gpus"]),
        resources=_select_custom_resources(node["capacity"]),
        used_resources=_select_custom_resources(used),
        running=running,
        reserved_for=reserved_step and f"{reserved_step.partition(':')[0]}:{step_names[reserved_step]}",
        seen_at=to_datetime(node["last_heartbeat_at"]),
        expires_at=to_datetime(node["expires_at"]) if "expires_at" in node else None,
        pid=node["pid"],
        worker_pid=node.get("worker_pid"),
        limits="cgroup" if "uses_cgroups" in node else "sampling",
        version=node.get("version"),
        restarting="restart_requested" in node,
        used_gpus=len(node["busy_gpus"]) + sum(node.get("gpu_shares", {}).values()) / GPU_UNITS,
        maintenance_at=to_datetime(window["start_at"]) if window else None,
        maintenance_until=to_datetime(window["end_at"]) if window and "end_at" in window else None,
    )


def read_nodes(connection: StoreConnection, name: str | None = None) -> list[NodeStatus]:
    """Return the status of every node, or of the node `name`."""
    return sorted(map(_build_status, read_node_records(connection, name)), key=lambda node: node.name)


def read_queue_lengths(connection: StoreConnection, queues: Sequence[str]) -> dict[str, int]:
    """Return the number of dispatch messages in each of Celery's `queues`."""
    return {queue: connection.execute_command("LLEN", CELERY_PREFIX + queue) for queue in queues}


def read_log_location(connection: StoreConnection, name: str) -> tuple[str, str]:
    """Return a node's host and log directory, or empty strings for an unknown node."""
    packed = connection.execute_command("HGET", "farm:nodes", name)
    node = unpack(packed) if packed else {}
    return node.get("host", ""), node.get("log_directory", "")


def send_control_message(connection: StoreConnection, name: str, message: ControlMessage) -> bool:
    """Publish a control message to a node. Return True if the node is subscribed."""
    return bool(
        connection.execute_command("PUBLISH", get_channel_name(connection.address.db, name), pack(message))
    )


def subscribe_control_messages(connection: StoreConnection, name: str) -> Iterator[ControlMessage]:
    """Yield the control messages of the node `name`, until the connection fails.

    The first is generated here, and tells the node that it may have missed some while it was not subscribed.
    """
    with connection.redis.pubsub(ignore_subscribe_messages=True) as subscriber:
        connection.run_with_retries(
            lambda: subscriber.subscribe(get_channel_name(connection.address.db, name))
        )
        yield {"type": "missed"}
        while True:
            message = connection.run_with_retries(lambda: subscriber.get_message(timeout=5))
            if message is None:
                # A connection that was dropped silently fails only when it is written to.
                connection.run_with_retries(subscriber.ping)
            elif message["type"] == "message":
                yield unpack(message["data"])
