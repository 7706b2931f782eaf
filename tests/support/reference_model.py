"""A reference model of task states, which recomputes the state of every task after each change."""

from dataclasses import dataclass, field

FINAL = {"succeeded", "failed", "cancelled", "skipped"}
UNSTARTED = {"held", "waiting", "queued"}


@dataclass(eq=False)
class Task:
    index: int
    group: str
    fixed_state: str | None = None
    """`claimed`, or the final state that it keeps whatever happens upstream."""
    held: bool = False
    cancel_pending: bool = False
    batched: bool = False
    failures: int = 0
    attempts: int = 0
    state: str = ""


@dataclass(eq=False)
class Step:
    job: int
    name: str
    tasks: list[Task]
    retries: int = 0
    priority: int = 0
    held: bool = False
    edges: list = field(default_factory=list)
    """Each is a function from a task of this step to `met`, `blocked` or `broken`."""


def all_succeeded(states):
    return "broken" if states & (FINAL - {"succeeded"}) else "met" if states <= FINAL else "blocked"


def all_ended(states):
    return "met" if states <= FINAL else "blocked"


def one_failed(states):
    return "blocked" if not states <= FINAL else "met" if "failed" in states else "broken"


CONDITIONS = {"after": all_succeeded, "after_any": all_ended, "after_fail": one_failed}


class Model:
    def __init__(self):
        self.steps = []
        self._states = {}

    def edge(self, condition, upstream_tasks, key=lambda task: None):
        """Return a dependency of each task on the `upstream_tasks` that have the same `key`."""
        groups = {}
        for task in upstream_tasks:
            groups.setdefault(key(task), []).append(task)

        def get_status(task):
            cache_key = get_status, key(task)
            if cache_key not in self._states:
                self._states[cache_key] = condition({each.state for each in groups[key(task)]})
            return self._states[cache_key]

        return get_status

    def update_states(self):
        self._states.clear()
        for step in self.steps:
            for task in step.tasks:
                task.state = self._compute_state(step, task)

    def _compute_state(self, step, task):
        if task.fixed_state:
            return (
                task.fixed_state if task.fixed_state != "claimed" else "queued" if task.batched else "running"
            )
        statuses = {edge(task) for edge in step.edges}
        if "broken" in statuses:
            return "skipped"
        return "held" if task.held or step.held else "waiting" if "blocked" in statuses else "queued"

    def apply_action(self, action, tasks):
        for task in tasks:
            if action == "cancel" and task.fixed_state == "claimed":
                task.cancel_pending = True
            elif action == "cancel" and not task.fixed_state:
                task.fixed_state = "skipped" if task.state == "skipped" else "cancelled"
            elif action == "retry":
                task.fixed_state, task.failures, task.cancel_pending = None, 0, False
            elif action in ("hold", "release") and task.fixed_state in (None, "claimed"):
                task.held = action == "hold"
        self.update_states()

    def report(self, step, task, outcome):
        """`outcome` is None for a task that is requeued without having started."""
        task.attempts += outcome is not None
        task.failures += outcome == "exit"
        if outcome == "succeeded":
            task.fixed_state = "succeeded"
        elif outcome == "exit" and (task.cancel_pending or task.failures > step.retries):
            task.fixed_state = "failed"
        else:
            task.fixed_state = "cancelled" if task.cancel_pending else None
        task.held &= task.fixed_state is None
        task.batched = False
