"""The changes of qalter and `scontrol update`. Options that they do not mention keep their values."""

from typing import Any

from farm import Client
from farm.dialects import rows
from farm.dialects.builder import JobBuilder
from farm.dialects.notes import GROUP_NOTE, MEMORY_NOTES, QUEUE_GROUP, compute_memory
from farm.errors import InputError
from farm.model.job.options import parse_options
from farm.protocol.listings import StepInfo

_LIMIT_NAMES = {"time": "time limit", "max_running": "limit on running tasks"}


def alter_job(client: Client, selector: str, builder: JobBuilder) -> int:
    """Apply the options in `builder` to `JOB` or `JOB.TASKS`, and return the number of tasks changed."""
    if builder.prologue:
        raise InputError("limits on CPU time, files and the stack are fixed at submission; submit it again")
    job, dot, tasks = selector.partition(".")
    # Steps that need identical changes are altered together, in one atomic operation.
    batches: dict[str, tuple[dict[str, Any], list[str]]] = {}
    for step in rows.list_steps(client.select(selector)):
        step_selector = f"{job}:{step.status.name}{dot}{tasks}"
        if not tasks or rows.try_select(client, step_selector):
            changes = _compute_changes(step, builder)
            batches.setdefault(repr(changes), (changes, []))[1].append(step_selector)
    operations = [(client.select(*selectors), changes) for changes, selectors in batches.values()]
    if len(operations) > 1:
        # Validate every operation first, so that an error in one step leaves the others unchanged.
        for selection, changes in operations:
            selection.alter(dry_run=True, **changes)
    return sum(selection.alter(**changes).tasks for selection, changes in operations)


def _compute_changes(step: StepInfo, builder: JobBuilder) -> dict[str, Any]:
    """Return the options for `Selection.alter` that apply `builder` to `step`."""
    scheduling, old_notes = step.scheduling, step.notes
    notes, changes = dict(builder.notes), dict(builder.options)
    for option, limit_name in _LIMIT_NAMES.items():
        if option in changes and not changes[option]:
            if getattr(scheduling, option):
                raise InputError(f"a job's {limit_name} can be raised but not removed; give a large value")
            del changes[option]
    if "queue" in notes:
        template = changes.pop("template", None)
        if template != step.requested_template and (template or "queue" in old_notes):
            raise InputError("a job cannot enter or leave a queue that is a template; submit it again")
        if old_notes.get("queue_hosts"):
            changes.setdefault("node", "*")
    if group_notes := [key for key in notes if key.startswith(GROUP_NOTE)]:
        changes["group"] = [*_get_retained_clauses(step, group_notes), *changes.get("group", ())] or ["all"]
    memory = {kind: int(old_notes[kind]) for kind in MEMORY_NOTES if kind in old_notes}
    if compute_memory(memory, scheduling.cpus) != scheduling.mem:
        memory = {}  # The notes are stale, because `mem` was set directly after they were written.
    if "mem" not in changes and (builder.memory or (memory and "cpus" in changes)):
        memory |= builder.memory
        cpus = parse_options({"cpus": changes.get("cpus", scheduling.cpus)})["cpus"]
        changes["mem"] = compute_memory(memory, cpus)
        changes["mem_per_cpu"] = memory.get("mem_per_cpu", 0)
        notes |= {kind: str(memory.get(kind, 0)) for kind in MEMORY_NOTES}
    # Removing an absent limit changes nothing. Set the current priority again to get the task count.
    return changes | {"notes": notes} if changes or notes else {"priority": scheduling.priority}


def _get_retained_clauses(step: StepInfo, replaced_notes: list[str]) -> list[str]:
    """Return the group clauses of `step`, without those that the notes `replaced_notes` recorded."""
    clauses = ["|".join(clause) for clause in step.requested_groups if clause != ("all",)]
    for key in replaced_notes:
        if step.notes.get(key) in clauses:
            clauses.remove(step.notes[key])
        elif key == QUEUE_GROUP and step.notes.get(key) != "":
            # Clauses that no note records were set by farm's own commands, and count as the queue.
            clauses = [clause for clause in clauses if clause in step.notes.values()]
    return clauses
