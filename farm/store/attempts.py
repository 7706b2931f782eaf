"""The packed record of an attempt, which a runner writes and clients read."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from farm.model.records import Attempt, LogLocation
from farm.store.packing import create_packer, to_datetime, unpack_all
lazy from farm.store.schema.records import ClaimRecord

# Any other outcome is the reason of a failure. "output" is a failure to store the task's output.
_STATES = {state: state for state in ("succeeded", "cancelled", "requeued", "running", "unknown")}
_STATES["held"] = _STATES["deferred"] = "requeued"
_REASONS = {"output": "lost"}
CODE_DIGEST_BYTES = 6
_pack = create_packer().pack


class AttemptRecord(NamedTuple):
    """One attempt. Times are in microseconds, and `start` counts from the claim."""

    ordinal: int
    number: int
    outcome: str
    exit_code: int | None = None
    signal: int | None = None
    start: int | None = None
    duration: int | None = None
    cpu: int | None = None
    max_rss_kib: int | None = None
    log_start: int | None = None
    log_length: int | None = None
    message: str | None = None
    files: Sequence[Sequence[int]] | None = None
    """The fields of a `FileRecord` for each existing path that the command names."""
    code: Sequence[int] | None = None
    """The digest of the code that ran and the git commit, if any, each abbreviated to CODE_DIGEST_BYTES."""


type Report = tuple[int, str, bytes] | tuple[int, str, bytes, bytes]
"""An ordinal, its outcome, its packed record, and its result if it wrote one."""


def build_report(record: AttemptRecord, result: bytes | None = None) -> Report:
    """Pack a record for the spool and the store. The packer is shared, so only the main thread may call."""
    outcome = record.outcome
    # A success has a message only if idle processes were terminated. The store counts those for each step.
    if record.message and outcome == "succeeded":
        outcome = "succeeded_with_leftovers"
    if result is None:
        return record.ordinal, outcome, _pack(record)
    return record.ordinal, outcome, _pack(record), result


class ClaimHeader(NamedTuple):
    """The fields that the records of one claim share. `claimed` is in microseconds."""

    kind: str
    node: str
    runner: str
    serial: int
    revision: int
    cpus: int
    claimed: int
    source_job: int | None = None
    """For a reused task, the job that ran it."""
    source_ordinal: int | None = None
    gpus: Sequence[str] = ()
    gpu_share: int | None = None
    """The GPU_UNITS of the one device in `gpus`, if it was shared."""


type AttemptEntry = tuple[ClaimHeader, AttemptRecord]
"""An attempt as it is stored. Readers of whole steps use it directly, since an `Attempt` costs far more."""


def unpack_entries(packed: bytes) -> Iterator[AttemptEntry]:
    """Yield the attempts in `packed`, in the order written. A later record corrects an earlier one."""
    for fields in unpack_all(packed):
        if isinstance(fields[0], str):
            header = ClaimHeader(*fields)
            if header.gpus and not header.source_job:
                # Lua writes false for the absent fields before `gpus`.
                header = header._replace(source_job=None, source_ordinal=None)
        else:
            yield header, AttemptRecord(*fields)


def build_running_entry(claim: ClaimRecord, *, silent: bool) -> AttemptEntry:
    """Return the attempt that a claim is running. Until it is reported, its start is that of the claim."""
    cpus = dict(claim["resources"]).get("cpus", 0)
    header = ClaimHeader(
        claim["kind"],
        claim["node"],
        claim["runner"],
        claim["serial"],
        claim["revision"],
        cpus,
        claim["claimed_at"],
    )._replace(gpus=claim.get("gpus", ()), gpu_share=claim.get("gpu_share"))
    number, outcome = claim.get("attempt_numbers", [1])[0], "unknown" if silent else "running"
    return header, AttemptRecord(
        claim["ordinals"][0],
        number,
        outcome,
        start=0,
        cpu=claim.get("cpu_time"),
        max_rss_kib=claim.get("max_rss_kib") or None,
        log_start=claim.get("log_offset", 0),
    )


def get_state(record: AttemptRecord) -> str:
    """Return the value of `Attempt.state`."""
    return _STATES.get(record.outcome, "failed")


def get_reason(record: AttemptRecord) -> str | None:
    """Return the value of `Attempt.reason`."""
    return None if record.outcome in _STATES else _REASONS.get(record.outcome, record.outcome)


def get_start_time(header: ClaimHeader, record: AttemptRecord) -> int | None:
    """Return when an attempt started, in microseconds."""
    return None if record.start is None else header.claimed + record.start


def get_end_time(header: ClaimHeader, record: AttemptRecord) -> int | None:
    """Return when an attempt ended, in microseconds."""
    if record.start is None or record.duration is None:
        return None
    return header.claimed + record.start + record.duration


def get_duration(record: AttemptRecord) -> float | None:
    """Return the value of `Attempt.seconds`."""
    return None if record.start is None or record.duration is None else record.duration / 1e6


def get_code_version(record: AttemptRecord) -> tuple[str | None, str | None]:
    """Return the values of `Attempt.code_digest` and `Attempt.git_commit`."""
    digest, commit, *_ = *(part.to_bytes(CODE_DIGEST_BYTES).hex() for part in record.code or ()), None, None
    return digest, commit


def get_peak_memory(record: AttemptRecord) -> int | None:
    """Return the value of `Attempt.max_rss_bytes`."""
    return None if record.max_rss_kib is None else record.max_rss_kib * 1024


def build_attempt(entry: AttemptEntry, job: int, step: str | None) -> Attempt:
    """Convert a stored entry to the record that users see."""
    header, record = entry
    start, end, log_start = (
        get_start_time(header, record),
        get_end_time(header, record),
        record.log_start or 0,
    )
    log_end = None if record.log_length is None else log_start + record.log_length
    location = (
        header.source_job or job,
        header.runner,
        header.serial,
        log_start,
        log_end,
        header.source_ordinal,
    )
    code_digest, git_commit = get_code_version(record)
    return Attempt(
        job=job,
        step=step,
        ordinal=record.ordinal if header.kind == "task" else None,
        kind=header.kind,
        number=record.number,
        revision=header.revision,
        node=header.node,
        state=get_state(record),
        cpus=header.cpus,
        claimed_at=to_datetime(header.claimed / 1000),
        reason=get_reason(record),
        exit_code=record.exit_code,
        signal=record.signal,
        started_at=None if start is None else to_datetime(start / 1000),
        ended_at=None if end is None else to_datetime(end / 1000),
        cpu_seconds=None if record.cpu is None else record.cpu / 1e6,
        max_rss_bytes=get_peak_memory(record),
        message=record.message,
        log=LogLocation(*location) if header.runner else None,
        reused_from=header.source_job,
        gpus=tuple(header.gpus),
        code_digest=code_digest,
        git_commit=git_commit,
    )


def pack_reused_attempt(entry: AttemptEntry, source_job: int, ordinal: int, packer: Any) -> bytes:
    """Pack a success as the first attempt of another job's task, with a header that names its source."""
    header, record = entry
    origin = (*header[:4], 1, header.cpus, header.claimed, source_job, record.ordinal, header.gpus)
    packed: bytes = packer.pack(origin) + packer.pack((ordinal, 1, *record[2:]))
    return packed
