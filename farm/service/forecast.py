"""Estimates a step's duration and memory from its canaries."""

from farm.model.states import FINAL_STATES
from farm.model.sweep.axes import group_into_ranges
from farm.protocol.reports import Forecast
from farm.service.selection_reader import StepSelection
from farm.store import explanation


def _estimate_concurrency(selection: StepSelection) -> int:
    scheduling, decision = (
        selection.detail.terms,
        explanation.explain_step(selection.connection, selection.step.id),
    )
    requirements = {"cpus": scheduling.cpus, "mem": scheduling.required_mem, "gpus": scheduling.gpus}
    requirements |= {f"resource:{name}": count for name, count in scheduling.resources.items()}

    def count_fitting_tasks(capacity: dict[str, int]) -> list[int]:
        return [
            int(capacity[name] // amount if amount >= 1 else capacity[name] * (1 / amount // 1))
            for name, amount in requirements.items()
            if amount and name in capacity
        ]

    per_node = [
        limit
        for limit in (int(scheduling.exclusive), scheduling.per_node, *scheduling.tags.values())
        if limit
    ]
    slot_count = sum(
        min(count_fitting_tasks(node.capacity) + per_node)
        for node in decision.nodes
        if node.eligible and node.state == "up"
    )
    return min(slot_count, scheduling.max_running or slot_count, *count_fitting_tasks(decision.farm_capacity))


def forecast_step(selection: StepSelection) -> Forecast | None:
    """Return the step's forecast, or None until all of its canaries have succeeded."""
    status = selection.step.status
    if not selection.step.canaries or status.canary:
        return None
    canaries = list(selection.with_ordinals(group_into_ranges(selection.step.canaries)).read_tasks())
    times = [task.attempts[-1].seconds or 0 for task in canaries if task.state == "succeeded"]
    if not times or not all(task.final for task in canaries):
        return None
    return Forecast(
        job=selection.job.status.job,
        step=status.name,
        canaries=len(times),
        task_seconds=sum(times) / len(times),
        max_rss_bytes=max(task.max_rss_bytes or 0 for task in canaries) or None,
        tasks=status.total - len(canaries) - selection.step.reused,
        left=sum(count for state, count in status.counts.items() if state not in FINAL_STATES),
        at_once=_estimate_concurrency(selection),
        selector=selection.step.selector,
    )
