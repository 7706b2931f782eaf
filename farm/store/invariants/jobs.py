"""Checks that jobs' states, steps' counts and the scheduling indexes agree with the pages and claims."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

from farm.model.states import CLAIMED_CODES, CODES, FINAL_STATES, VIEWS
from farm.store import attempts
from farm.store.connection import StoreConnection
from farm.store.invariants.reading import read_atomically, read_node_names, unpack_active_claims
from farm.store.jobs import list_owned_jobs, list_owners
from farm.store.packing import unpack
from farm.store.scripts import PAGE_SIZE
lazy from farm.store.schema.records import ClaimRecord, JobRecord, StepRecord

# The limits of one transaction, so that it does not block other clients.
_MAX_JOBS = 200
_MAX_PAGES = 4000
_MAX_TASKS_WITH_ATTEMPTS = 16 * PAGE_SIZE

type _Pages = dict[int, str]
type _Problem = tuple[int, str]
"""A job's id and a description."""


@dataclass
class _Job:
    """A job's record and those of its steps."""

    record: JobRecord
    steps: list[StepRecord]

    @property
    def page_count(self) -> int:
        return sum(1 + step["total"] // PAGE_SIZE for step in self.steps)


def _batch_by_weight[T](items: Iterable[T], get_weight: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and total + get_weight(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += get_weight(item)
    if batch:
        yield batch


def _unpack_job(packed: dict[bytes, bytes]) -> _Job | None:
    """Return None if the job has been purged."""
    if b"job" not in packed:
        return None
    job: JobRecord = unpack(packed[b"job"])
    return _Job(
        job, [unpack(packed[b"%d:%d" % (job["id"], index + 1)]) for index in range(job["step_count"])]
    )


def _decode_pages(raw: dict[bytes, bytes]) -> _Pages:
    return {int(number): codes.decode() for number, codes in raw.items()}


def _scan_pages(connection: StoreConnection, step_id: str) -> _Pages:
    pages: _Pages = {}
    cursor = None
    while cursor != 0:
        key = f"farm:pages:{step_id}"
        cursor, raw = connection.execute_command("HSCAN", key, cursor or 0, "COUNT", _MAX_PAGES)
        pages |= _decode_pages(raw)
    return pages


def _describe_step_problem(step: StepRecord, problem: str) -> _Problem:
    return step["job"], f"step {step['job']}:{step['name']} {problem}"


def _check_pages(
    step: StepRecord, pages: _Pages, queued_pages: set[int], claims: list[ClaimRecord]
) -> Iterator[str]:
    counts = Counter("".join(pages.values()))
    counts[step["default_code"]] += step["total"] - counts.total()
    if +counts != dict(step["counts"]) or not counts.keys() <= CODES.keys():
        yield f"counts {step['counts']}, but its pages hold {dict(+counts)}"
    unindexed = (number for number in pages.keys() - queued_pages if number < step["cursor"])
    if sum(pages[number].count("q") for number in unindexed) > step.get("escalated_count", 0):
        yield "has queued tasks that no claim would find"
    claimed = sorted(ordinal for claim in claims if claim["kind"] == "task" for ordinal in claim["ordinals"])
    marked = sorted(
        number * PAGE_SIZE + index
        for number, codes in pages.items()
        if any(code in codes for code in CLAIMED_CODES)
        for index, code in enumerate(codes)
        if code in CLAIMED_CODES
    )
    if claimed != marked:
        yield f"marks tasks {marked} as claimed, but its claims hold {claimed}"
    if len(claims) != step["claim_count"]:
        yield f"counts {step['claim_count']} claims, but has {len(claims)}"


def _check_attempts(
    connection: StoreConnection, pages: Sequence[tuple[StepRecord, int]]
) -> Iterator[_Problem]:
    """Check that each task that succeeded or failed has a matching attempt."""
    replies = read_atomically(
        connection,
        *(("HGET", f"farm:pages:{step['id']}", number) for step, number in pages),
        *(("LRANGE", f"farm:attempts:{step['id']}:{number}", 0, -1) for step, number in pages),
    )
    for (step, number), codes, packed in zip(pages, replies, replies[len(pages) :], strict=False):
        latest: dict[int, tuple[int, str]] = {}
        for _, record in attempts.unpack_entries(b"".join(packed)):
            if record.number >= latest.get(record.ordinal, (0, ""))[0]:
                latest[record.ordinal] = record.number, attempts.get_state(record)
        for ordinal, code in enumerate((codes or b"").decode(), number * PAGE_SIZE):
            last = latest.get(ordinal)
            if code in "sf" and (not last or (code == "s" and last[1] != "succeeded")):
                problem = f"has task {ordinal} {CODES[code]}, but its last record is {last}"
                yield _describe_step_problem(step, problem)


def _check_index(job: JobRecord, step: StepRecord) -> Iterator[str]:
    is_ready = (
        step["view"] == "open"
        and "q" in step["counts"]
        and step["claim_count"] < step.get("max_running", float("inf"))
        and "result_buffer_full" not in step
    )
    if is_ready != (step["number"] in dict(job["ready_steps"]).get(step["scheduling_class"], ())):
        yield "is ready but not indexed" if is_ready else "is indexed but not ready"


def _check_state(job: _Job, claims: list[ClaimRecord], *, is_listed_active: bool) -> Iterator[str]:
    record, unfinished = job.record, False
    for step in job.steps:
        has_claims = any(claim.get("step") == step["id"] for claim in claims)
        accepts_calls = "accepts_calls" in step and step["view"] not in FINAL_STATES
        unfinished |= any(VIEWS[step["view"]][code] not in FINAL_STATES for code in dict(step["counts"]))
        unfinished |= "call_token" in step and (has_claims or accepts_calls)
    ended = "ended_at" in record
    if ended == (unfinished or bool(record["hosts"])) or ended != (record["state"] in FINAL_STATES):
        yield f"is {record['state']}, which disagrees with its tasks"
    if ended == is_listed_active:
        yield f"is {record['state']}, which disagrees with the list of active jobs"
    if ended and claims:
        yield "has ended but still holds a claim"


def _check_batch(
    connection: StoreConnection, earlier: Sequence[_Job], nodes: list[str]
) -> Iterator[_Problem]:
    """Check jobs in one transaction. `earlier` is a previous read of them, which determines what to read."""
    job_ids = [job.record["id"] for job in earlier]
    steps = {step["id"]: step for job in earlier for step in job.steps}
    classes = [(job.record["id"], name) for job in earlier for name in dict(job.record["ready_steps"])]
    # Pages that exceed one transaction are read before it, and are checked only if their step is unchanged.
    scanned = {
        step["id"]: _scan_pages(connection, step["id"])
        for job in earlier
        if job.page_count > _MAX_PAGES
        for step in job.steps
        if step["total"] > _MAX_TASKS_WITH_ATTEMPTS
    }
    small_steps = [step_id for step_id in steps if step_id not in scanned]
    farm, active_scores, *rest = read_atomically(
        connection,
        ("HGET", "farm:meta", "state"),
        ("ZMSCORE", "farm:active_jobs", *job_ids),
        *(("HGETALL", f"farm:job:{job_id}") for job_id in job_ids),
        *(("HGETALL", f"farm:pages:{step_id}") for step_id in small_steps),
        *(("ZRANGE", f"farm:queued_pages:{step_id}", 0, -1) for step_id in steps),
        *(("ZSCORE", f"farm:class_jobs:{name}", f"{job_id:012}") for job_id, name in classes),
        *(("HGETALL", f"farm:claims:{name}") for name in nodes),
    )
    replies = iter(rest)
    current = [_unpack_job(next(replies)) for _ in job_ids]
    pages = scanned | {step_id: _decode_pages(next(replies)) for step_id in small_steps}
    queued_pages = {step_id: set(map(int, next(replies))) for step_id in steps}
    ranks = {pair: next(replies) for pair in classes}
    all_claims, has_fences = unpack_active_claims(replies), bool(unpack(farm)["fences"])
    for earlier_job, job, active_score in zip(earlier, current, active_scores, strict=True):
        if job is None:
            continue
        record, job_id = job.record, job.record["id"]
        claims = [claim for claim in all_claims if claim["job"] == job_id]
        for step in job.steps:
            step_id, problems = step["id"], [] if has_fences else list(_check_index(record, step))
            if step_id not in scanned or step == steps[step_id]:
                step_claims = [claim for claim in claims if claim.get("step") == step_id]
                problems += _check_pages(step, pages[step_id], queued_pages[step_id], step_claims)
            yield from (_describe_step_problem(step, problem) for problem in problems)
        problems = list(_check_state(job, claims, is_listed_active=active_score is not None))
        if earlier_job.record["ready_steps"] == record["ready_steps"] and any(
            ranks[job_id, name] != record["rank"] for name in dict(record["ready_steps"])
        ):
            problems.append("is missing from its scheduling class, or has the wrong rank there")
        yield from ((job_id, f"job {job_id} {problem}") for problem in problems)
    existing_pages = ((steps[step_id], number) for step_id, numbers in pages.items() for number in numbers)
    for batch in _batch_by_weight(
        existing_pages, lambda page: min(page[0]["total"], PAGE_SIZE), _MAX_TASKS_WITH_ATTEMPTS
    ):
        yield from _check_attempts(connection, batch)


def _find_problems(
    connection: StoreConnection, job_ids: Sequence[int], nodes: list[str]
) -> Iterator[_Problem]:
    hashes = read_atomically(connection, *(("HGETALL", f"farm:job:{job_id}") for job_id in job_ids))
    for batch in _batch_by_weight(
        filter(None, map(_unpack_job, hashes)), lambda job: job.page_count, _MAX_PAGES
    ):
        yield from _check_batch(connection, batch, nodes)


def check_jobs(connection: StoreConnection) -> Iterator[str]:
    """Yield each inconsistency in any owner's jobs."""
    nodes = read_node_names(connection)
    all_ids = (job_id for owner in list_owners(connection) for job_id in list_owned_jobs(connection, owner))
    for job_ids in batched(all_ids, _MAX_JOBS, strict=False):
        for job_id in sorted({job_id for job_id, _ in _find_problems(connection, job_ids, nodes)}):
            # Check it again, since a node that has joined meanwhile may hold claims that were not read.
            yield from (text for _, text in _find_problems(connection, [job_id], read_node_names(connection)))
