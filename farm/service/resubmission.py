"""The handler of `farm.protocol.resubmission`, which rebuilds a specification from a stored job."""

from collections.abc import Container, Iterator
from dataclasses import replace
from itertools import chain

from farm.errors import InputError, NotFoundError, PermissionDeniedError, RefusedError
from farm.model.command.launch import Launch
from farm.model.job.context import Submitter
from farm.model.job.spec import Dependency, JobSpec, StepSpec
from farm.protocol.resubmission import GetJobSpec
from farm.service.dispatch import Access, Principal, handles
from farm.service.selection_reader import StepSelection, read_selected_steps
from farm.store import blobs, jobs, notifications, specs
from farm.store.connection import StoreConnection
from farm.store.packing import unpack
from farm.store.specs import StepDetail


def _load_launch(connection: StoreConnection, detail: StepDetail) -> Launch:
    digest = detail.stored["script"]
    return replace(detail.launch, script=blobs.fetch_blob(connection, digest) if digest else None)


def _list_dependencies(selection: StepSelection, selected_steps: Container[str]) -> Iterator[Dependency]:
    """Yield the step's dependencies. One on a step that is not resubmitted refers to the old job."""
    step, job_id = selection.step, selection.job.status.job
    for option, target in step.status.after:
        upstream_id, _, part = target.partition(":")
        match = tuple(step.match_keys) if option == "after_each" else ()
        if int(upstream_id) == job_id and part in selected_steps:
            yield Dependency(option, part, True, match)
        elif not jobs.find_missing_jobs(selection.connection, [int(upstream_id)]):
            yield Dependency(option, target, False, match)


def _build_step(selection: StepSelection, selected_steps: list[str]) -> StepSpec:
    step, sweep = selection.step, selection.detail.sweep
    if step.calls:
        raise RefusedError(f"job {selection.job.status.job} is Python calls; run the program that made them")
    launch = _load_launch(selection.connection, selection.detail)
    ranges = list(selection.read_ordinals())
    if sum(map(len, ranges)) < len(sweep):
        if len(selected_steps) > 1:
            raise InputError(
                "some tasks of several steps are selected; name one step, "
                "or resubmit the whole job with --skip-done to run only what has not succeeded"
            )
        ordinals = list(chain(*ranges))
        sweep, launch = sweep.select_subset(ordinals), launch.select_subset(ordinals)
    dependencies = tuple(_list_dependencies(selection, selected_steps))
    canary = len(step.canaries) or None
    return StepSpec(step.status.name, launch, sweep, selection.detail.requested, dependencies, canary=canary)


@handles(GetJobSpec, Access.OWNER)
def get_job_spec(connection: StoreConnection, principal: Principal, request: GetJobSpec) -> JobSpec:
    if len(request.query.job_parts) > 1:
        raise InputError(
            f"{len(request.query.job_parts)} jobs are selected; resubmit one at a time, by its id"
        )
    selections = [each for each in read_selected_steps(connection, request.query) if each.has_tasks()]
    if not selections:
        raise NotFoundError("no task is selected, so there is nothing to resubmit")
    job = selections[0].job
    # An administrator's copy would run the owner's commands and environment as the administrator.
    if connection.is_shared and job.status.owner != principal.name:
        raise PermissionDeniedError(f"only {job.status.owner} can resubmit job {job.status.job}")
    step_names = [each.step.status.name for each in selections]
    steps = tuple(_build_step(each, step_names) for each in selections)
    hooks = {kind: specs.load_step(connection, digest) for kind, digest in job.hooks.items()}
    # A launch with `clean_env` has stored only the basic variables.
    details = (*(each.detail for each in selections), *hooks.values())
    stored = min(details, key=lambda detail: detail.launch.clean_env).stored
    input_digests = {
        digest for step in steps for digest in (step.launch.stdin_digest, *step.launch.input_digests.values())
    }
    spec = JobSpec(
        job.status.name,
        steps,
        unpack(blobs.fetch_blob(connection, stored["environment"])),
        stored["umask"],
        node_prepare=hooks["prepare"].launch if "prepare" in hooks else None,
        node_release=hooks["release"].launch if "release" in hooks else None,
        labels=job.status.labels,
        inputs={digest: blobs.fetch_blob(connection, digest) for digest in input_digests if digest},
        submitter=Submitter(**stored.get("submitter", {})),
    )
    for hook in hooks.values():
        spec = replace(spec, hook_time=hook.terms.time or spec.hook_time)
    if subscription := notifications.read_subscription(connection, job.status.job):
        spec = replace(spec, notify=subscription["targets"], notify_on=sorted(subscription["events"]))
    return spec
