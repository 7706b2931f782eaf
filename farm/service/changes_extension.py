"""Validates `farm alter --time` for running tasks, whose time limit it can only raise."""

from datetime import timedelta

from farm.errors import RefusedError
from farm.model.config import Config
from farm.model.job.options import parse_options
from farm.model.job.scheduling import get_template_limit
from farm.model.units import format_duration
from farm.protocol.changes import ChangeTasks
from farm.service.access import Principal
from farm.service.selection_reader import StepSelection
from farm.store import nodes


def get_extended_limit(request: ChangeTasks) -> float | None:
    """Return the seconds to which `request` raises the time limits of running tasks, or None."""
    states = request.query.filters.states
    if request.action != "alter" or (states and "running" not in states):
        return None
    seconds: float | None = parse_options({"time": request.options.get("time")}).get("time")
    return seconds


def count_extensions(
    selection: StepSelection, request: ChangeTasks, config: Config, principal: Principal
) -> int:
    """Return how many running tasks `request` may extend. Raise RefusedError if a limit forbids it."""
    seconds = get_extended_limit(request)
    if not seconds or not (running_count := selection.count_states().get("running", 0)):
        return 0
    maximum = get_template_limit("time", selection.detail.requested, config)
    if seconds > maximum and not principal.is_admin:
        raise RefusedError(
            f"the templates limit --time to {format_duration(maximum)};"
            " only an administrator can extend a running task beyond that"
        )
    ordinals = None if selection.has_all_points else list(selection.read_ordinals())
    for node in nodes.read_nodes(selection.connection):
        deadline = min(filter(None, (node.expires_at, node.maintenance_at)), default=None)
        for task in node.running if deadline and not principal.is_admin else ():
            is_selected = (task.job, task.step) == (selection.job.status.job, selection.detail.name) and (
                ordinals is None or any(task.ordinal in span for span in ordinals)
            )
            if is_selected and deadline and task.since + timedelta(seconds=seconds) > deadline:
                raise RefusedError(
                    f"--time {format_duration(seconds)} ends after {deadline.astimezone():%Y-%m-%d %H:%M},"
                    f" when node {node.name} stops or begins its maintenance"
                )
    return running_count
