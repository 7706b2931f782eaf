"""Autoscaling pools in the store, and the demand for their nodes."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict

from farm.capacity import detect_memory
from farm.errors import NotFoundError, RefusedError
from farm.model.node import NodeOptions
from farm.model.pools import Pool, PoolAllocation, PoolMode, PoolOptions, PoolState
from farm.store.connection import StoreConnection
from farm.store.schema import functions
from farm.store.schema.pools import DemandReply, NodeTemplate, PoolMismatch, PoolSupply, UpdatePoolRequest

# Part of a node's lifetime has passed by its first claim. A task that needs all of it would never start, and
# would cause allocations without end.
_MAX_STARTUP_SECONDS = 30


def _update_pool(connection: StoreConnection, request: UpdatePoolRequest) -> None:
    name = request["name"]
    match functions.UPDATE_POOL.call(connection, request).get("rejection"):
        case "exists":
            raise RefusedError(f"a pool named {name} exists: first `farm autoscale remove {name}`")
        case "removing":
            raise RefusedError(f"pool {name} is being removed, which ends when its last node has stopped")
        case "missing":
            raise NotFoundError(f"there is no pool named {name!r}: `farm autoscale list` lists them")
        case "not_leader":
            raise RefusedError("this server is no longer the leader")


def add_pool(connection: StoreConnection, options: PoolOptions) -> None:
    """Store a new pool. Adding an identical pool again has no effect."""
    value = json.dumps(asdict(options), sort_keys=True)
    _update_pool(connection, {"name": options.name, "action": "add", "value": value})


def set_pool_mode(connection: StoreConnection, name: str, mode: PoolMode) -> None:
    """Set the mode of the pool `name`, with a new revision."""
    _update_pool(connection, {"name": name, "action": "set_mode", "value": f"{mode} {os.urandom(4).hex()}"})


def write_pool_state(connection: StoreConnection, pool: Pool, instance: str) -> None:
    """Store `pool.state`. Raise RefusedError unless the server `instance` is the leader."""
    name, value = pool.options.name, json.dumps(asdict(pool.state))
    _update_pool(connection, {"name": name, "action": "set_state", "value": value, "instance": instance})


def delete_pool(connection: StoreConnection, name: str, instance: str) -> None:
    """Delete the pool `name`. Raise RefusedError unless the server `instance` is the leader."""
    _update_pool(connection, {"name": name, "action": "delete", "value": "", "instance": instance})


def read_pools(connection: StoreConnection) -> list[Pool]:
    """Return all pools, sorted by name."""
    fields = connection.execute_command("HGETALL", "farm:pools")
    pools = []
    for name in sorted(field.split()[1] for field in fields if field.startswith(b"options ")):
        options, state = (
            json.loads(fields[b"options " + name]),
            json.loads(fields.get(b"state " + name, "{}")),
        )
        options["node"] = NodeOptions(**options["node"])
        state["allocations"] = [PoolAllocation(**entry) for entry in state.get("allocations", ())]
        mode, _, revision = fields.get(b"mode " + name, b"active").decode().partition(" ")
        pools.append(Pool(PoolOptions(**options), mode, revision, PoolState(**state)))
    return pools


def build_node_template(pool: Pool) -> NodeTemplate:
    """Describe the pool's next node. Until one has registered, its default memory is that of this host."""
    node = pool.options.node
    capacity = {
        "cpus": node.slots or 1,
        "mem": node.mem or pool.state.observed_mem or detect_memory(),
        "gpus": len(node.gpus or ()),
    }
    template: NodeTemplate = {
        "pool": pool.options.name,
        "capacity": capacity | {f"resource:{name}": count for name, count in node.resources.items()},
        "groups": node.groups,
    }
    if lifetime := pool.options.lifetime:
        template["lifetime"] = round((lifetime - min(_MAX_STARTUP_SECONDS, lifetime / 10)) * 1000)
    return template


def compute_demand(connection: StoreConnection, supplies: list[PoolSupply]) -> DemandReply:
    """Return how many new nodes of each pool the queued tasks could use, and the surplus pending nodes."""
    return functions.COMPUTE_DEMAND.call(connection, {"pools": supplies})


def find_mismatches(
    connection: StoreConnection, pools: Sequence[Pool], step_id: str
) -> dict[str, PoolMismatch]:
    """Return the reason for each pool whose nodes cannot run the step, by the pool's name."""
    templates = [build_node_template(pool) for pool in pools]
    reply = functions.EXPLAIN_POOLS.call(connection, {"step": step_id, "templates": templates})
    return {mismatch["pool"]: mismatch for mismatch in reply["mismatches"]}
