"""Explains why a step is not placed on a node. The decisions come from the rules that a claim applies."""

from itertools import islice

from farm.model.job.scheduling import SchedulingOptions
from farm.model.limits import PRIORITY
from farm.model.quotas import describe_use, format_amount
from farm.model.values import MAX_LISTED_NAMES, format_names
from farm.store import explanation, quotas
from farm.store.connection import StoreConnection
from farm.store.explanation import NodeDecision, PlacementDecision


def _describe_requirements(scheduling: SchedulingOptions) -> str:
    amounts = {
        "cpus": scheduling.cpus,
        "mem": scheduling.required_mem,
        "gpus": scheduling.gpus,
        **scheduling.resources,
    }
    description = [
        "needs",
        ", ".join(format_amount(name, count) for name, count in amounts.items() if count),
    ]
    description += ["and a node to itself"] if scheduling.exclusive else []
    description += [f"in group {' and '.join(map('|'.join, scheduling.groups))}"] if scheduling.groups else []
    description += [f"on {format_names(scheduling.nodes)}"] if scheduling.nodes else []
    return " ".join(description)


def _describe_node(node: NodeDecision, step_id: str) -> str:
    detail = node.detail or ""
    match node.reason:
        case "closed" if node.state == "drained":
            return f"is drained ({node.drained})"
        case "closed":
            return "has no Celery worker consuming" if node.state == "starting" else f"is {node.state}"
        case "account":
            return detail
        case "capacity":
            return f"has only {format_amount(detail, node.capacity.get(detail, 0))}"
        case "busy":
            reservation = " and is reserved for it" if node.reserved_for == step_id else ""
            return f"has {format_amount(detail, node.free[detail])} free{reservation}"
        case "reserved":
            return f"is reserved for a wider task of job {detail.partition(':')[0]}"
        case "maintenance" if node.maintenance_at:
            start = f"{node.maintenance_at.astimezone():%Y-%m-%d %H:%M}"
            return f"has maintenance from {start}, before its --time would be over"
        case "per_node":
            return "is at its --per-node limit" + ("" if ":" in detail else f" for {detail}")
    return {
        "node": "is not listed in --node",
        "group": f"is not in group {detail}",
        "excluded": "is excluded",
        "prepare_failed": "failed its --node-prepare",
        "preparing": "is running its --node-prepare",
        "releasing": "is running its --node-release",
        "lifetime": "stops before its --time would be over",
        "backoff": "had consecutive failures, and is in backoff while other nodes try",
        "quota": "has more CPUs than its owner's quota has left, and --exclusive takes them all",
        "preempting": "is requeuing preemptible tasks for another job",
        "preempted": "is requeuing preemptible tasks for it",
        "spread": "is busier than another node",
        "free": "has room and is about to start one",
    }[node.reason]


def _describe_nodes(decision: PlacementDecision, step_id: str) -> list[str]:
    # Nodes that the step's placement excludes are omitted, unless there are no others.
    eligible = [node for node in decision.nodes if node.reason not in ("node", "group")] or decision.nodes
    groups: dict[str, list[str]] = {}
    for node in eligible:
        groups.setdefault(_describe_node(node, step_id), []).append(node.node)
    return [
        f"{names[0]} {description}" if len(names) == 1 else f"each of {format_names(names)} {description}"
        for description, names in islice(groups.items(), 2 * MAX_LISTED_NAMES)
    ]


def _describe_competitor(decision: PlacementDecision, scheduling: SchedulingOptions) -> list[str]:
    competitor = decision.competitor
    if not competitor:
        return []
    if competitor["reason"] == "fair_share":
        cause = f"{competitor['owner']} has used less of their fair share"
    elif scheduling.preemptible and competitor["priority"] >= -PRIORITY:
        cause = "it is not preemptible"
    else:
        cause = "it has a higher priority"
    return [f"job {competitor['job']} of {competitor['owner']} goes first, because {cause}"]


def explain_placement(connection: StoreConnection, step_id: str, scheduling: SchedulingOptions) -> str:
    """Describe a step's requirements and what prevents it from starting on each node."""
    decision = explanation.explain_step(connection, step_id)
    if scheduling.max_running and decision.running >= scheduling.max_running:
        return f"--max-running {scheduling.max_running} is reached; `farm alter --max-running` raises it"
    if decision.limit == "result_buffer_full":
        return "its Executor has yet to collect the results of earlier calls"
    if decision.limit == "submitter_silent":
        return (
            "its Executor's program has been silent, and the store has no room for more results;"
            " resume that program, or use `farm cancel` if it is gone"
        )
    if decision.limit == "owner_limit":
        return f"its owner is at the farm's limit of {decision.detail} running tasks"
    if decision.limit == "quota":
        use = describe_use(quotas.read_quota_status(connection, decision.owner), str(decision.detail))
        return (
            f"{_describe_requirements(scheduling)}; the quota of {decision.owner} has no room for it,"
            f" with {use} in use; --preemptible tasks run beyond the quota"
        )
    if decision.limit == "quota_waiter":
        return (
            f"the rest of the quota of {decision.owner} is kept for job {decision.detail}, which goes first"
        )
    if decision.limit:
        name = str(decision.detail)
        capacity = format_amount(name, decision.farm_capacity[name])
        return f"{_describe_requirements(scheduling)}; too few of the farm's {capacity} are free"
    parts = [_describe_requirements(scheduling)]
    if unknown_nodes := sorted(set(scheduling.nodes) - {node.node for node in decision.nodes}):
        noun = "node" if len(unknown_nodes) == 1 else "nodes"
        parts.append(f"unknown {noun} {format_names([repr(name) for name in unknown_nodes])}")
    parts += _describe_competitor(decision, scheduling) + _describe_nodes(decision, step_id)
    if not decision.nodes:
        parts.append("the farm has no node yet: `farm node start` adds one")
    elif not any(node.eligible for node in decision.nodes):
        parts.append("no known node could run it, so it waits for one to join or for `farm alter`")
    return "; ".join(parts)
