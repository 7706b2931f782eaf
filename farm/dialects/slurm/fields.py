"""The states and ids of jobs in Slurm's listings."""

from collections.abc import Iterable

from farm.dialects import rows
from farm.dialects.rows import Row
from farm.dialects.slurm import notation
from farm.errors import InputError

STATES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "OUT_OF_MEMORY": "OOM",
    "NODE_FAIL": "NF",
    "REQUEUED": "RQ",
    "SUSPENDED": "S",
    "CONFIGURING": "CF",
    "PREEMPTED": "PR",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "RESV_DEL_HOLD": "RD",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "RESIZING": "RS",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
}
FINISHED_STATES = frozenset(["COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL"])
"""The final states that `get_state` returns."""
_FAILURES = {"timeout": "TIMEOUT", "memory": "OUT_OF_MEMORY", "lost": "NODE_FAIL"}


def parse_states(args: Iterable[str]) -> set[str]:
    """Convert long or abbreviated state names to a set of long names."""
    valid_names = {short: name for name, short in STATES.items()} | {name: name for name in STATES}
    states: set[str] = set()
    for word in map(str.upper, args):
        if word != "ALL" and word not in valid_names:
            raise InputError(f"Invalid job state specified: {word}")
        states |= set(STATES) if word == "ALL" else {valid_names[word]}
    return states


def get_state(row: Row) -> str:
    """Return Slurm's long state name for `row`. It never contains a space."""
    if row.state in rows.PENDING:
        return "PENDING"
    if row.state in rows.RUNNING:
        return "COMPLETING" if row.job.state == "cancelling" else "RUNNING"
    if row.state == "failed":
        return _FAILURES.get((row.attempt and row.attempt.reason) or "", "FAILED")
    return {"succeeded": "COMPLETED", "requeued": "REQUEUED"}.get(row.state, "CANCELLED")


def _is_single_task(row: Row) -> bool:
    return len(row.indices) == 1 and len(row.indices[0]) == 1


def format_indices(row: Row) -> str:
    """Format the indices like `3-10%2`. Stepped ranges are expanded, because clients cannot parse them."""
    if not row.is_array:
        return "N/A"
    parts = (
        f"{part[0]}-{part[-1]}" if part.step == 1 and len(part) > 1 else ",".join(map(str, part))
        for part in row.indices
    )
    max_running = row.state in rows.PENDING and not _is_single_task(row) and row.scheduling.max_running
    return ",".join(parts) + f"%{max_running}" * bool(max_running)


def format_job_id(row: Row) -> str:
    """Format the id as `12`, `12_3` or `12_[3-10%2]`."""
    if not row.is_array:
        return str(row.job.job)
    return (
        f"{row.job.job}_{format_indices(row)}"
        if _is_single_task(row)
        else f"{row.job.job}_[{format_indices(row)}]"
    )


def get_numeric_id(row: Row) -> int:
    """Return the value of the task's SLURM_JOB_ID."""
    is_array_task = row.is_array and _is_single_task(row)
    return int(row.job.job * 10**notation.INDEX_DIGITS + row.indices[0][0]) if is_array_task else row.job.job


def get_reason(row: Row) -> str:
    """Return Slurm's reason code for the state of `row`."""
    step = row.step.status
    if row.state == "queued":
        is_throttled = step.counts.get("running", 0) >= (row.scheduling.max_running or float("inf"))
        return "JobArrayTaskLimit" if is_throttled else "Resources"
    if row.state == "waiting":
        return "Dependency" if step.after else "BeginTime"
    if row.state == "failed":
        return "TimeLimit" if get_state(row) == "TIMEOUT" else "NonZeroExitCode"
    return {"held": "JobHeldUser", "skipped": "DependencyNeverSatisfied"}.get(row.state, "None")
