"""Creating a job in the store."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from farm.errors import InputError, NotFoundError, RefusedError
from farm.model.command.launch import Launch
from farm.model.command.programs import Programs
from farm.model.digests import compute_digest
from farm.model.job.context import select_basic_variables
from farm.model.job.pairing import Pairing
from farm.model.job.scheduling import RequestedOptions, SchedulingOptions
from farm.model.job.spec import JobSpec, StepSpec
from farm.model.sweep.indices import IndexSet
from farm.model.sweep.product import Sweep
from farm.store import blobs, reuse, specs
from farm.store.connection import ScriptError, StoreConnection
from farm.store.packing import pack, unpack
from farm.store.schema import functions
lazy from farm.store.schema.messages import SubmitRequest, SubmittedEdge, SubmittedStep
lazy from farm.store.schema.records import IdempotencyKeyRecord, JobMetadata

_INLINE_BYTES = 256 * 1024
_MAX_DEPENDENCIES = 20_000


@dataclass(frozen=True)
class Edge:
    """A resolved dependency on a job, on a step of a job or, without `job`, on a sibling step."""

    option: str
    condition: str
    """A `Condition` of the store's schema."""
    job: int | None
    step: int | None
    step_name: str | None
    each: bool = False
    pairing: Pairing | None = None
    indices: IndexSet | None = None

    @property
    def part(self) -> str | None:
        """What follows the job in a selector of its target."""
        return self.step_name if self.indices is None else f"{self.step_name}.{self.indices}"


@dataclass(frozen=True)
class BoundStep:
    """A step with its template applied and its dependencies bound."""

    spec: StepSpec
    scheduling: SchedulingOptions
    edges: Sequence[Edge]
    reused: reuse.Reused = field(default_factory=reuse.Reused)

    def select_canaries(self) -> list[int]:
        """Return the ordinals that run first, evenly spaced among the tasks that are not reused."""
        count, sweep, done = self.spec.canary or 0, self.spec.sweep, self.reused.entries
        if not 0 < count < len(sweep) - len(done):
            return []
        if not done:
            return sweep.sample_evenly(count)
        new = [ordinal for ordinal in range(len(sweep)) if ordinal not in done]
        return [new[index * (len(new) - 1) // max(count - 1, 1)] for index in range(count)]


@dataclass(frozen=True)
class Receipt:
    """The result of a submission. `unschedulable_steps` has the steps that no node could run."""

    job: int
    existed: bool
    unschedulable_steps: list[int]
    completion_position: str | None = None
    """The position of the completion stream before this job was created."""


class StaleConfigError(RefusedError):
    """The configuration changed while a request was being prepared."""


class _SubmissionBuilder:
    """Builds the parts of a submit request, and collects the blobs that they use."""

    def __init__(self, job: JobSpec) -> None:
        self.blobs = dict(job.inputs)
        self._job = job

    def add(self, content: bytes) -> str:
        digest = compute_digest(content)
        self.blobs[digest] = content
        return digest

    def add_spec(
        self,
        name: str,
        launch: Launch,
        sweep: Sweep,
        scheduling: SchedulingOptions,
        requested: RequestedOptions,
        programs: Programs,
    ) -> str:
        packed_sweep, chunks = sweep.to_dict()
        self.blobs |= chunks
        environment = self._job.environment
        stored: specs.StoredStep = {
            "name": name,
            "launch": launch.to_dict(),
            "sweep": packed_sweep,
            "terms": scheduling.to_dict(),
            "asked": requested,
            "script": None if launch.script is None else self.add(launch.script),
            "environment": self.add(
                pack(select_basic_variables(environment) if launch.clean_env else environment)
            ),
            "umask": self._job.umask,
            "programs": programs,
            "submitter": self._job.submitter._asdict(),
        }
        return self.add(pack(stored))

    def add_hook(self, name: str, launch: Launch | None, programs: Programs) -> str | None:
        if launch is None:
            return None
        return self.add_spec(name, launch, Sweep(), SchedulingOptions(time=self._job.hook_time), {}, programs)

    def add_edge(self, edge: Edge) -> SubmittedEdge:
        record: SubmittedEdge = {"condition": edge.condition}
        if edge.job is None:
            record["sibling"] = edge.step
        else:
            record["source"] = str(edge.job) if edge.step is None else f"{edge.job}:{edge.step}"
        if edge.each:
            record["per_task"] = True
        if edge.pairing:
            record["tables"] = {
                "upstream": self.add(edge.pairing.up.tobytes()),
                "groups": self.add(edge.pairing.groups.tobytes()),
                "members": self.add(edge.pairing.members.tobytes()),
                "downstream": self.add(edge.pairing.down.tobytes()),
            }
        return record

    def add_step(self, number: int, step: BoundStep, programs: Programs) -> SubmittedStep:
        spec = step.spec
        digest = self.add_spec(spec.name, spec.launch, spec.sweep, step.scheduling, spec.requested, programs)
        total = 0 if spec.launch.calls else len(spec.sweep)
        return {
            "number": number,
            "name": spec.name,
            "total": total,
            "scheduling": specs.build_scheduling_record(step.scheduling, digest),
            "call_token": spec.launch.calls["token"] if spec.launch.calls else None,
            "held": spec.hold or None,
            "begin_at": spec.begin and round(spec.begin * 1000),
            "canaries": step.select_canaries() or None,
            "has_task_dependencies": any(edge.each for edge in step.edges) or None,
            "edges": [self.add_edge(edge) for edge in step.edges],
        }


def check_edges(steps: Sequence[BoundStep]) -> None:
    """Refuse a job with more dependencies than one script can bind quickly."""
    if sum(len(step.edges) for step in steps) > _MAX_DEPENDENCIES:
        raise InputError(f"a job may have at most {_MAX_DEPENDENCIES:,} dependencies: gather them in stages")


def find_job_by_key(connection: StoreConnection, job: JobSpec, owner: str) -> int | None:
    """Return the job that already has this job's key. Refuse if its specification differs."""
    packed = job.key and connection.execute_command("HGET", "farm:idempotency_keys", f"{owner}\0{job.key}")
    if not packed:
        return None
    holder: IdempotencyKeyRecord = unpack(packed)
    if holder["digest"] != job.compute_digest():
        raise _translate_error(ScriptError("key_conflict", holder["job"]), job)
    return holder["job"]


def submit_job(
    connection: StoreConnection,
    job: JobSpec,
    steps: Sequence[BoundStep],
    owner: str,
    revision: int,
    programs: Sequence[Programs],
    uid: int | None = None,
) -> Receipt:
    """Create the job atomically. `revision` is that of the configuration whose templates were applied.

    `programs` has an entry for each step, followed by those of node prepare and node release.
    """
    check_edges(steps)
    builder = _SubmissionBuilder(job)
    after = [[(edge.option, edge.job, edge.part) for edge in step.edges] for step in steps]
    metadata: JobMetadata = {"labels": dict(job.labels), "after": after}
    if canary_steps := {
        s.spec.name: (s.select_canaries(), len(s.reused.entries)) for s in steps if s.spec.canary
    }:
        metadata["canary_steps"] = canary_steps
    if match_keys := {
        step.name: list(each.match) for step in job.steps for each in step.dependencies if each.match
    }:
        metadata["match_keys"] = match_keys
    request: SubmitRequest = {
        "token": os.urandom(12).hex(),
        "revision": revision,
        "name": job.name,
        "owner": owner,
        "uid": uid,
        "key": job.key,
        "digest": None if job.key is None else job.compute_digest(),
        "metadata": pack(metadata),
        "prepare": builder.add_hook("prepare", job.node_prepare, programs[-2]),
        "release": builder.add_hook("release", job.node_release, programs[-1]),
        "steps": [
            builder.add_step(number, step, programs[number - 1]) for number, step in enumerate(steps, 1)
        ],
        "subscription": (
            {"targets": list(job.notify), "events": dict.fromkeys(job.notify_on, True)}
            if job.notify
            else None
        ),
        "sizes": {},
        "blobs": {},
    }
    request["sizes"] = {digest: len(content) for digest, content in builder.blobs.items()}
    inline_bytes_left, staged = _INLINE_BYTES, {}
    for digest, content in builder.blobs.items():
        if len(content) <= inline_bytes_left:
            request["blobs"][digest], inline_bytes_left = content, inline_bytes_left - len(content)
        else:
            staged[digest] = content
    try:
        if size := sum(map(len, staged.values())) + sum(step.reused.size for step in steps):
            functions.CHECK_SPACE.call(connection, {"bytes": size})
        for requested, step in zip(request["steps"], steps, strict=True):
            if step.reused.entries:
                requested["reused"] = reuse.stage_reused_tasks(connection, step.reused)
        for digest, content in staged.items():
            blobs.stage_blob(connection, digest, content)
        reply = functions.SUBMIT_JOB.call(connection, request)
    except ScriptError as error:
        raise _translate_error(error, job) from None
    if reply.get("work_deferred"):
        connection.drain_work_list(reply)
    return Receipt(
        reply["job"],
        reply.get("existed", False),
        reply.get("unschedulable_steps", []),
        reply.get("completion_position"),
    )


def _translate_error(error: ScriptError, job: JobSpec) -> Exception:
    match error.code:
        case "stale_config":
            return StaleConfigError("the farm's configuration keeps changing: submit again")
        case "key_conflict":
            return RefusedError(
                f"--key {job.key!r} belongs to job {error.detail}, which is specified differently:"
                " use another key"
            )
        case "not_found":
            return NotFoundError(f"there is no job {error.detail} to wait for: `farm status` lists the jobs")
        case "store_full":
            return RefusedError(f"the store takes no new jobs: {error.detail}")
        case _:
            return RefusedError("a staged part of the job expired before it was complete: submit again")
