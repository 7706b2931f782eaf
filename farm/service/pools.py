"""Handlers of `farm.protocol.pools`, and the pools' part of `farm why`."""

import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime

from farm.errors import RefusedError
from farm.model.pools import AllocationStatus, Pool, PoolStatus
from farm.model.quotas import format_amount
from farm.model.units import format_duration
from farm.model.values import format_names
from farm.protocol.pools import AddPool, ListPools, SetPoolMode
from farm.service.audit import record_action
from farm.service.dispatch import Access, Principal, handles
from farm.store import pools
from farm.store.connection import StoreConnection
from farm.store.leadership import has_leader
from farm.store.schema.pools import PoolMismatch

_AUDIT_ACTIONS = {"active": "resume", "paused": "pause", "removing": "remove", "evicting": "remove"}


@handles(AddPool, Access.ADMIN)
def add_pool(connection: StoreConnection, principal: Principal, request: AddPool) -> bool:
    options = request.options
    options.validate()
    connection.open()
    if connection.is_shared:
        if options.provider != "command":
            raise RefusedError(
                f"a shared farm's nodes run as root, which a job of --provider {options.provider} does not;"
                " use --provider command"
            )
        # The service account runs the commands, so the administrator's home and variables do not apply.
        options = replace(options, directory=None, environment={})
    pools.add_pool(connection, options)
    record_action(connection, principal, "add", f"pool {options.name}")
    return has_leader(connection)


@handles(SetPoolMode, Access.ADMIN)
def set_pool_mode(connection: StoreConnection, principal: Principal, request: SetPoolMode) -> None:
    pools.set_pool_mode(connection, request.name, request.mode)
    record_action(connection, principal, _AUDIT_ACTIONS[request.mode], f"pool {request.name}")


@handles(ListPools, Access.ADMIN)
def list_pools(connection: StoreConnection, principal: Principal, request: ListPools) -> list[PoolStatus]:
    return [_build_status(pool) for pool in pools.read_pools(connection)]


def _build_status(pool: Pool) -> PoolStatus:
    options, state = pool.options, pool.state
    is_in_backoff = pool.mode == "active" and state.retry_at > time.time()
    allocation_states = [allocation.state for allocation in state.allocations]
    return PoolStatus(
        name=options.name,
        provider=options.provider,
        state="backoff" if is_in_backoff else "removing" if pool.mode == "evicting" else pool.mode,
        min_nodes=options.min_nodes,
        max_nodes=options.max_nodes,
        slots=options.node.slots or 0,
        running=allocation_states.count("running"),
        pending=sum(name not in ("running", "ending") for name in allocation_states),
        allocations=[AllocationStatus(each.node, each.state, each.job_id) for each in state.allocations],
        last_error=state.last_error,
        failed_at=datetime.fromtimestamp(state.failed_at, UTC) if state.failed_at else None,
        retry_at=datetime.fromtimestamp(state.retry_at, UTC) if is_in_backoff else None,
    )


def _describe_mismatch(pool: Pool, mismatch: PoolMismatch) -> str:
    template, detail = pools.build_node_template(pool), mismatch.get("detail", "")
    match mismatch["reason"]:
        case "capacity":
            return f"its nodes have only {format_amount(detail, template['capacity'].get(detail, 0))}"
        case "lifetime":
            return f"its nodes accept a --time of at most {format_duration(template['lifetime'] // 1000)}"
        case "group":
            return f"its nodes are not in group {detail}"
        case "node":
            return "its nodes are not listed in --node"
        case "prepare_failed":
            return "the job's --node-prepare has failed on several of its nodes"
        case "quota":
            return "its nodes have more CPUs than the owner's quota has left"
    return detail or mismatch["reason"]


def _describe_pool(pool: Pool, shows_errors: bool) -> str:
    status = _build_status(pool)
    parts = [f"has {status.running} running and {status.pending} pending of at most {status.max_nodes} nodes"]
    if pending := [str(each) for each in status.allocations if each.state not in ("running", "ending")]:
        parts[0] += f": {format_names(pending)}"
    if status.state in ("paused", "removing"):
        parts.append("it is paused" if status.state == "paused" else "it is being removed")
    if status.retry_at:
        parts.append(f"it is in backoff until {status.retry_at.astimezone():%H:%M:%S}")
    if pool.state.failure_count and shows_errors:
        parts.append(f"last error: {status.last_error}")
    return "; ".join(parts)


def explain_pools(connection: StoreConnection, principal: Principal, step_id: str) -> Iterator[str]:
    """Yield a line for each pool that says whether it will start nodes for the step."""
    all_pools = pools.read_pools(connection)
    if not all_pools:
        return
    mismatches = pools.find_mismatches(connection, all_pools, step_id)
    for pool in all_pools:
        name = pool.options.name
        if mismatch := mismatches.get(name):
            yield f"pool {name} starts no node for it, because {_describe_mismatch(pool, mismatch)}"
        else:
            yield f"pool {name} {_describe_pool(pool, principal.is_admin)}"
    if not has_leader(connection):
        yield "no pool can start a node, because no server is running: `farm server start` starts one"
