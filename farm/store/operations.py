"""Cancel, hold, release, retry and alter: stage the selection, start atomically, and await confirmation."""

import os
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import batched

from farm.backoff import generate_delays
from farm.errors import RefusedError, UnconfirmedError
from farm.model.digests import compute_digest
from farm.model.job.scheduling import RequestedOptions, SchedulingOptions
from farm.model.records import Change
from farm.store import blobs, specs
from farm.store.connection import ScriptError, StoreConnection
from farm.store.packing import pack
from farm.store.schema import functions
from farm.store.specs import StepDetail
from farm.store.submission import StaleConfigError
lazy from farm.store.schema.messages import StartOperationRequest
lazy from farm.store.schema.records import OperationPart, SchedulingRecord, Signal

_MAX_RANGES_PER_PART = 500
_MAX_WEIGHT_PER_REQUEST = 20_000


@dataclass(frozen=True)
class Target:
    """The tasks of one step that an operation applies to. Without `ranges`, that is all of them."""

    step: str
    ranges: Iterable[range] | None = None
    whole_job: bool = False
    scheduling: SchedulingRecord | None = None
    """From `stage_revision`, if the operation changes the step's scheduling options."""


def stage_revision(
    connection: StoreConnection,
    detail: StepDetail,
    scheduling: SchedulingOptions,
    requested: RequestedOptions,
) -> SchedulingRecord:
    """Stage the specification of a step's next revision, and return its scheduling record."""
    content = pack(detail.stored | {"terms": scheduling.to_dict(), "asked": requested})
    blobs.stage_blob(connection, compute_digest(content), content)
    return specs.build_scheduling_record(scheduling, compute_digest(content))


def _split_target(target: Target) -> Iterator[OperationPart]:
    part: OperationPart | None = {"step": target.step} if target.ranges is None else None
    for ranges in batched(target.ranges or (), _MAX_RANGES_PER_PART, strict=False):
        if part:
            yield part
        part = {"step": target.step, "ranges": [end for span in ranges for end in (span.start, span.stop)]}
    if part:
        yield {**part, "is_last": True, "whole_job": target.whole_job, "scheduling": target.scheduling}


def start_operation(
    connection: StoreConnection,
    action: str,
    targets: Iterable[Target],
    states: Collection[str] = (),
    revision: int | None = None,
    signal: Signal | None = None,
    begin: float | None = None,
    time_limit: float | None = None,
) -> str:
    """Apply `action` to the targets' tasks, or to those in one of `states`. Return the operation's id.

    An alter raises the time limits of the targets' running tasks to `time_limit` seconds.
    """
    request: StartOperationRequest = {
        "id": os.urandom(8).hex(),
        "first_part": 0,
        "parts": [],
        "revision": revision,
    }
    weight = 0
    try:
        for part in (part for target in targets for part in _split_target(target)):
            if weight >= _MAX_WEIGHT_PER_REQUEST:
                functions.START_OPERATION.call(connection, request)
                request["first_part"] += len(request["parts"])
                request["parts"], weight = [], 0
            request["parts"].append(part)
            weight += 20 + len(part.get("ranges", ()))
        request["operation"] = {
            "action": action,
            "states": dict.fromkeys(states, True) or None,
            "signal": signal,
            "begin_at": begin and round(begin * 1000),
            "time_limit": round(time_limit * 1000) if time_limit else None,
        }
        reply = functions.START_OPERATION.call(connection, request)
        if reply.get("work_deferred"):
            connection.drain_work_list(reply)
    except ScriptError as error:
        if error.code == "stale_config":
            raise StaleConfigError("the farm's configuration keeps changing: try again") from None
        raise RefusedError(
            f"operation {request['id']}: staged parts expired after 3600 s; retry the request"
        ) from None
    return request["id"]


def wait_for_confirmation(connection: StoreConnection, operation: str, *, gone: bool) -> Change:
    """Wait until no runner can start a selected task and, with `gone`, until cancelled ones exit."""
    delays = generate_delays(0.001, 0.1, 1.5)
    while True:
        reply = functions.CONFIRM_OPERATION.call(connection, {"id": operation, "wait_for_exit": gone})
        if reply["applied"] and not reply["remaining_count"]:
            return Change(reply["job_count"], reply["task_count"])
        if reply["applied"] and reply["silent"] and not reply["waiting"]:
            names = sorted(dict(reply["silent"]))
            raise UnconfirmedError(
                f"recorded, but not confirmed by silent node {', '.join(names)}, whose tasks stay unknown"
                f" until it reports: if it is dead, `farm node remove {names[0]}`"
            )
        time.sleep(next(delays))
