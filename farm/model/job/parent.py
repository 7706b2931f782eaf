"""The task, if any, inside which this process runs."""

import os
from typing import NamedTuple


class ParentTask(NamedTuple):
    """Identifies a running task by its node and its runner."""

    node: str
    runner: str
    owner: str | None = None
    """Set by the service of a shared farm. Reports are ignored unless the task belongs to this user."""


def get_parent_task() -> ParentTask | None:
    """Return the enclosing task according to the environment, or None outside a task."""
    runner = os.environ.get("FARM_RUNNER")
    return ParentTask(os.environ.get("FARM_NODE", ""), runner) if runner else None
