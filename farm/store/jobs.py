"""Finding, reading and purging jobs."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import batched, zip_longest

from farm.model.limits import PREEMPTIBLE_OFFSET
from farm.model.records import JobStatus, StepStatus
from farm.model.selectors import format_step_selector
from farm.model.states import TASK_STATES, VIEWS
from farm.store.connection import StoreConnection
from farm.store.packing import to_datetime, unpack
from farm.store.schema import functions
lazy from farm.store.schema.messages import PurgeReply, PurgeRequest, ReadJobsReply
lazy from farm.store.schema.records import JobMetadata, JobRecord, PurgedUsage, StepRecord

_IDS_PER_COMMAND = 5000


@dataclass(frozen=True)
class StepState:
    """A step as the store holds it, with the status that users see."""

    id: str
    selector: str
    number: int
    spec: str
    view: str
    default: str
    """The code of a task whose page does not exist."""
    begin: float | None
    prepare_failed: bool
    """Node prepare has failed on every node that could run the step."""
    status: StepStatus
    calls: bool = False
    """The tasks are Python calls. The sweep has every index, of which `status.total` exist so far."""
    open: bool = False
    """The submitter may add more calls."""
    sealed: bool = False
    """Skipped tasks have been cancelled, so that no upstream retry queues them again."""
    canaries: Sequence[int] = ()
    """The ordinals that run first, or ran first."""
    reused: int = 0
    match_keys: Sequence[str] = field(default=(), kw_only=True)
    leftover_task_count: int = field(default=0, kw_only=True)
    """How many tasks succeeded and left idle processes, which were terminated."""


@dataclass(frozen=True)
class JobState:
    """A consistent snapshot of a job, with the positions of the two streams at that time."""

    status: JobStatus
    steps: tuple[StepState, ...]
    hosts: dict[str, str]
    """The state of each node that the job has prepared or must still release."""
    hooks: dict[str, str]
    """The digests of the specifications of `prepare` and `release`, if the job has them."""
    event_position: str
    completion_position: str
    uid: int | None = field(default=None, kw_only=True)
    """The owner's uid, on a shared farm."""


def _sort_counts(counts: Counter[str]) -> dict[str, int]:
    return {state: counts[state] for state in TASK_STATES if counts[state] > 0}


def _describe_cause(step: StepRecord, names: dict[str, str]) -> str | None:
    if step.get("prepare_failed"):
        return "--node-prepare failed on every node that could run it"
    for dependency, status in dict(step["broken_dependencies"]).items():
        source, condition = dependency.split()
        upstream = f"step {names[source]}" if source in names else f"job {source.partition(':')[0]}"
        if condition == "fail":
            return f"it runs only if {upstream} fails, which it did not"
        return f"{upstream} " + {"failed": "failed", "cancelled": "was cancelled"}.get(status, "was skipped")
    if step["view"] == "skipped" and "max_failures" in step:
        return f"--max-failures {step['max_failures']} was reached"
    if "canaries" in step and "closed" not in step:
        return "a canary failed" if step.get("canary_failed") else "its canaries run first"
    return None


def _build_step_state(
    step: StepRecord, job: int, metadata: JobMetadata, unknown: int, names: dict[str, str]
) -> StepState:
    after = metadata["after"][step["number"] - 1]
    counts: Counter[str] = Counter({"running": -unknown, "unknown": unknown})
    for code, count in dict(step["counts"]).items():
        counts[VIEWS[step["view"]][code]] += count
    status = StepStatus(
        name=step["name"],
        total=step["total"],
        counts=_sort_counts(counts),
        revision=step["revision"],
        priority=step["priority"] + PREEMPTIBLE_OFFSET * ("preemptible" in step["requirements"]),
        cpus=step["requirements"]["resources"]["cpus"],
        after=tuple((option, f"{up or job}:{name}" if name else str(up)) for option, up, name in after),
        cause=_describe_cause(step, names),
        canary=("failed" if step.get("canary_failed") else "running") if "canaries" in step else None,
    )
    begin = step["begin_at"] / 1000 if "begin_at" in step else None
    return StepState(
        step["id"],
        format_step_selector(job, step["name"], len(names)),
        step["number"],
        step["spec"],
        step["view"],
        step["default_code"],
        begin,
        "prepare_failed" in step,
        status,
        "call_token" in step,
        "accepts_calls" in step and step["view"] not in ("cancelled", "skipped"),
        "closed" in step or "j" in step["counts"],
        *metadata.get("canary_steps", {}).get(step["name"], ((), 0)),
        match_keys=metadata.get("match_keys", {}).get(step["name"], ()),
        leftover_task_count=step.get("leftover_task_count", 0),
    )


def _build_job_state(hash_items: list[bytes], unknown: dict[str, int], reply: ReadJobsReply) -> JobState:
    fields = {
        name.decode(): unpack(value) for name, value in zip(hash_items[::2], hash_items[1::2], strict=True)
    }
    job: JobRecord = fields.pop("job")
    metadata: JobMetadata = fields.pop("metadata")
    names = {step_id: step["name"] for step_id, step in fields.items()}
    steps = tuple(
        _build_step_state(step, job["id"], metadata, unknown.get(step["id"], 0), names)
        for step in sorted(fields.values(), key=lambda step: step["number"])
    )
    counts: Counter[str] = Counter()
    for step in steps:
        counts.update(step.status.counts)
    only_unknown = job["state"] == "running" and counts["unknown"] and not counts["running"]
    status = JobStatus(
        job=job["id"],
        name=job["name"],
        owner=job["owner"],
        state="unknown" if only_unknown else job["state"],
        counts=_sort_counts(counts),
        total=counts.total(),
        submitted_at=to_datetime(job["submitted_at"]),
        started_at=to_datetime(job["started_at"]) if "started_at" in job else None,
        ended_at=to_datetime(job["ended_at"]) if "ended_at" in job else None,
        steps=tuple(step.status for step in steps),
        labels=metadata["labels"],
    )
    hooks = {"prepare": job.get("prepare"), "release": job.get("release")}
    return JobState(
        status,
        steps,
        dict(job["hosts"]),
        {kind: spec for kind, spec in hooks.items() if spec},
        reply["event_position"],
        reply["completion_position"],
        uid=job.get("uid"),
    )


def read_jobs(connection: StoreConnection, ids: Sequence[int]) -> Iterator[JobState]:
    """Yield the jobs among `ids` that exist, in that order."""
    done = 0
    while done < len(ids):
        reply, (found,) = functions.READ_JOBS.call_with_blobs(
            connection, {"jobs": list(ids[done : done + 500])}
        )
        done += reply["read_count"]
        for hash_items, unknown in found:
            yield _build_job_state(hash_items, dict(unpack(unknown)), reply)


def find_missing_jobs(connection: StoreConnection, ids: Sequence[int]) -> list[int]:
    """Return those of `ids` that no job has."""
    missing: list[int] = []
    for chunk in batched(ids, _IDS_PER_COMMAND, strict=False):
        if connection.execute_command("EXISTS", *(f"farm:job:{job}" for job in chunk)) < len(chunk):
            present = {job.status.job for job in read_jobs(connection, chunk)}
            missing += (job for job in chunk if job not in present)
    return missing


def list_owners(connection: StoreConnection) -> list[str]:
    """Return the name of every user who has submitted a job."""
    return [os.fsdecode(owner) for owner in connection.execute_command("HKEYS", "farm:owners")]


def _read_job_ids(
    connection: StoreConnection, key: str, first: int = 0, last: float = float("inf")
) -> list[int]:
    ids: list[int] = []
    while True:
        chunk = connection.execute_command("ZRANGEBYSCORE", key, first, last, "LIMIT", 0, _IDS_PER_COMMAND)
        ids += map(int, chunk)
        if len(chunk) < _IDS_PER_COMMAND:
            return ids
        first = ids[-1] + 1


def list_owned_jobs(connection: StoreConnection, owner: str, among: range | None = None) -> list[int]:
    """Return the ids of an owner's jobs, oldest first."""
    bounds = (among.start, among.stop - 1) if among is not None else ()
    return _read_job_ids(connection, f"farm:jobs:{owner}", *bounds)


def list_live_jobs(connection: StoreConnection) -> list[int]:
    """Return the ids of all owners' jobs that have not ended."""
    return _read_job_ids(connection, "farm:active_jobs")


def find_newest_job(connection: StoreConnection, owner: str, name: str | None = None) -> int | None:
    """Return the id of an owner's newest job, or of the newest with `name`."""
    if name is None:
        found = connection.execute_command("ZREVRANGEBYSCORE", f"farm:jobs:{owner}", "+inf", 0, "LIMIT", 0, 1)
    else:
        found = connection.execute_command(
            "ZREVRANGEBYLEX", f"farm:job_names:{owner}", f"({name}\1", f"[{name}\0", "LIMIT", 0, 1
        )
    return int(found[0].rpartition(b"\0")[2]) if found else None


def find_jobs_by_name(connection: StoreConnection, owner: str, name: str) -> list[int]:
    """Return the ids of an owner's jobs with `name`, oldest first."""
    found = connection.execute_command("ZRANGEBYLEX", f"farm:job_names:{owner}", f"[{name}\0", f"({name}\1")
    return [int(member.rpartition(b"\0")[2]) for member in found]


def list_job_names(connection: StoreConnection, owner: str) -> Iterator[tuple[str, int]]:
    """Yield the name and id of each of an owner's jobs."""
    start = b"-"
    while chunk := connection.execute_command(
        "ZRANGEBYLEX", f"farm:job_names:{owner}", start, "+", "LIMIT", 0, _IDS_PER_COMMAND
    ):
        for member in chunk:
            name, _, job = member.rpartition(b"\0")
            yield os.fsdecode(name), int(job)
        start = b"(" + chunk[-1]


def wait_for_completion(connection: StoreConnection, after: str, seconds: float) -> tuple[str, set[int]]:
    """Wait up to `seconds` for jobs to end. Return the next stream position and their ids."""
    reply = connection.execute_command(
        "XREAD", "BLOCK", max(1, round(seconds * 1000)), "STREAMS", "farm:job_completions", after
    )
    entries = reply[0][1] if reply else []
    return entries[-1][0].decode() if entries else after, {int(fields[b"job"]) for _, fields in entries}


def purge_jobs(
    connection: StoreConnection,
    ids: Sequence[int],
    *,
    dry_run: bool = False,
    ended: Sequence[datetime] = (),
    usage: Mapping[int, Sequence[PurgedUsage]] | None = None,
) -> list[int]:
    """Delete the jobs among `ids` that have ended and that no other job needs, and return their ids.

    With `ended`, a job is deleted only if it still has that end time. The newest jobs are deleted first,
    because a job needs an earlier one for the logs of the tasks that it reused. The `usage` of each
    deleted job is added to the purged usage.
    """
    purged: set[int] = set()
    stop = len(ids)
    while stop:
        start = max(0, stop - 200)
        end_times = [round(each.timestamp() * 1000) for each in ended[start:stop]]
        request: PurgeRequest = {
            "jobs": list(ids[start:stop]),
            "dry_run": dry_run,
            "ended_at": end_times or None,
            "usage": {job: usage[job] for job in ids[start:stop] if usage and job in usage},
        }
        reply: PurgeReply = {"backlog": True}
        while "purged" not in reply:
            connection.drain_work_list(reply)
            reply = functions.PURGE_JOBS.call(connection, request)
        connection.drain_work_list(reply)
        for job, reusing_jobs in zip_longest(reply["purged"], reply["reusing_jobs"]):
            if purged.issuperset(reusing_jobs or ()):
                purged.add(job)
        stop = start + reply["remaining_count"]
    return sorted(purged)


def read_last_job_id(connection: StoreConnection) -> int:
    """Return the highest job id that the store has issued."""
    return int(unpack(connection.execute_command("HGET", "farm:meta", "state"))["last_job_id"])


def find_purged_jobs(connection: StoreConnection, ids: Sequence[int]) -> list[int]:
    """Return those of `ids` that were issued and are no longer in the store."""
    last = read_last_job_id(connection)
    return find_missing_jobs(connection, [job for job in ids if job <= last])
