"""The request that cancels, holds, releases, requeues, signals, retries or alters tasks."""

from dataclasses import dataclass, field
from typing import Any, Literal

from farm.model.records import Change
from farm.protocol.base import Request
from farm.protocol.query import TaskQuery

type Action = Literal["cancel", "hold", "release", "requeue", "signal", "retry", "alter"]


@dataclass(frozen=True, slots=True)
class ChangeTasks(Request[Change]):
    """Apply `action` to the selected tasks atomically, and wait until the nodes have confirmed it."""

    query: TaskQuery
    action: Action
    dry_run: bool = False
    """Only validate the request and count the tasks that it would change."""
    wait_for_exit: bool = False
    """For `cancel`: also wait until the tasks' processes have exited."""
    options: dict[str, Any] = field(default_factory=dict)
    """For `retry` and `alter`: scheduling options as a job file writes them. The service parses them."""
    begin: float | None = None
    """For `retry` and `alter`: the earliest start, as a Unix time."""
    signal: int | None = None
    process_name: str | None = None
    """For `signal`: only the processes of this name, or with `command` only the task's first process."""
    conditions: tuple[str, ...] = ()
    """Only the tasks whose result rows pass these comparisons, such as `loss>2`, are changed."""
