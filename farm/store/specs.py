"""The stored specification of a revision of a step, and the scheduling record that Lua gets from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NotRequired, TypedDict

from farm.model.command.launch import Launch
from farm.model.digests import compute_digest
from farm.model.job.scheduling import RequestedOptions, SchedulingOptions
from farm.model.limits import GPU_UNITS, PREEMPTIBLE_OFFSET
from farm.model.sweep.product import Sweep
from farm.store import blobs
from farm.store.packing import pack, unpack
lazy from farm.model.command.programs import Programs
lazy from farm.store.connection import StoreConnection
lazy from farm.store.schema.records import Requirements, SchedulingRecord


class StoredStep(TypedDict):
    """The blob of one revision of a step. Blobs that were written in format 1 lack the optional fields."""

    name: str
    launch: dict[str, Any]
    """The result of `Launch.to_dict`."""
    sweep: Any
    """The first result of `Sweep.to_dict`."""
    terms: dict[str, Any]
    """The result of `SchedulingOptions.to_dict`."""
    asked: RequestedOptions
    script: str | None
    """The digest of the submitted script."""
    environment: str
    """The digest of the packed environment variables."""
    umask: int
    programs: NotRequired[Programs]
    submitter: NotRequired[dict[str, Any]]
    """The fields of a `Submitter`."""


@dataclass(frozen=True)
class StepDetail:
    """A step's command, sweep and scheduling options."""

    name: str
    launch: Launch
    sweep: Sweep
    terms: SchedulingOptions
    requested: RequestedOptions
    stored: StoredStep


def load_step(connection: StoreConnection, digest: str) -> StepDetail:
    """Read a revision of a step. Its tables are fetched on first use."""
    return unpack_step(connection, blobs.fetch_blob(connection, digest))


def fetch_many(connection: StoreConnection, digests: Sequence[str]) -> dict[str, bytes | None]:
    """Return packed specifications by digest, in one command. A purged one is None."""
    return dict(
        zip(
            digests,
            connection.execute_command("MGET", *(f"farm:blob:{each}" for each in digests)),
            strict=True,
        )
    )


def unpack_step(connection: StoreConnection, packed: bytes) -> StepDetail:
    """Return the revision that `packed` describes."""
    stored: StoredStep = unpack(packed)
    return StepDetail(
        name=stored["name"],
        launch=Launch.from_dict(stored["launch"]),
        sweep=Sweep.from_dict(stored["sweep"], partial(blobs.fetch_blob, connection)),
        terms=SchedulingOptions.from_dict(stored["terms"]),
        requested=stored["asked"],
        stored=stored,
    )


def _select_queue(scheduling: SchedulingOptions) -> tuple[str, bool]:
    """Return the queue that indexes a step, and whether dispatch messages must go to single nodes."""
    if len(scheduling.nodes) == 1:
        return f"node.{scheduling.nodes[0]}", True
    group = next((clause[0] for clause in scheduling.groups if len(clause) == 1), None)
    is_restricted = (
        scheduling.spread
        or scheduling.nodes
        or scheduling.exclude
        or len(scheduling.groups) > (group is not None)
    )
    return f"group.{group or 'all'}", bool(is_restricted)


def _omit_empty(fields: Mapping[str, object]) -> Any:
    """Remove the fields that are None, zero or empty, which Lua expects to be absent."""
    return {name: value for name, value in fields.items() if value}


def build_scheduling_record(scheduling: SchedulingOptions, spec: str) -> SchedulingRecord:
    """Return the options that Lua applies. `spec` is the digest of the revision."""
    resources = {f"resource:{name}": count for name, count in sorted(scheduling.resources.items())}
    requirements: Requirements = _omit_empty(
        {
            "resources": _omit_empty(
                {
                    "cpus": scheduling.cpus,
                    "mem": scheduling.required_mem,
                    "gpus": math.ceil(scheduling.gpus),
                }
                | resources
            ),
            "nodes": dict.fromkeys(scheduling.nodes, True),
            "exclude": dict.fromkeys(scheduling.exclude, True),
            "groups": scheduling.groups,
            "tags": scheduling.tags,
            "exclusive": scheduling.exclusive,
            "max_cpus": scheduling.max_cpus,
            "mem_per_cpu": scheduling.mem_per_cpu,
            "spread": scheduling.spread,
            "preemptible": scheduling.preemptible,
            "gpu_share": round(scheduling.gpus % 1 * GPU_UNITS),
            "time_limit": scheduling.time and max(1, round(scheduling.time * 1000)),
        }
    )
    queue, direct = _select_queue(scheduling)
    record: SchedulingRecord = _omit_empty(
        {
            "spec": spec,
            "requirements": requirements,
            "class": compute_digest(pack(requirements))[:16],
            "queue": queue,
            "direct_dispatch": direct,
            "per_node": scheduling.per_node,
            "max_running": scheduling.max_running,
            "retries": scheduling.retries,
            "no_rerun": not scheduling.rerun,
            "max_failures": scheduling.max_failures,
            "maximums": _omit_empty(
                {"mem": scheduling.max_mem, "time_limit": round(scheduling.max_time * 1000)}
            ),
        }
    )
    record["priority"] = scheduling.priority - PREEMPTIBLE_OFFSET * scheduling.preemptible
    return record
