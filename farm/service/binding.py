"""Applies templates to a new job's steps, and resolves their dependencies to existing jobs and steps."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace

from farm.errors import InputError, NotFoundError
from farm.model.config import Config
from farm.model.job.pairing import pair_subset, pair_sweeps
from farm.model.job.scheduling import resolve_scheduling
from farm.model.job.spec import Dependency, JobSpec, StepSpec
from farm.model.quotas import apply_quota, get_quota
from farm.model.selectors import parse_selector
from farm.model.values import make_unknown_name_error, prefix_errors
from farm.protocol.query import WHOLE_JOB, Filters
from farm.service import lookup, selection_reader
from farm.service.selection_reader import StepSelection
from farm.store.connection import StoreConnection
from farm.store.submission import BoundStep, Edge

_CONDITIONS = {
    "after": "ok",
    "after_each": "ok",
    "after_any": "any",
    "after_each_any": "any",
    "after_fail": "fail",
    "after_start": "start",
    "after_first_start": "first_start",
}
_ELEMENTWISE_OPTIONS = ("after_each", "after_each_any")


def bind_steps(connection: StoreConnection, job: JobSpec, config: Config, owner: str) -> list[BoundStep]:
    """Return the steps with scheduling options and edges. Dependencies within the job need no store."""
    steps_by_name = {step.name: (number, step) for number, step in enumerate(job.steps, 1)}
    bound = []
    for step in job.steps:
        with prefix_errors(f"step {step.name}") if len(steps_by_name) > 1 else nullcontext():
            edges = [
                edge
                for each in step.dependencies
                for edge in _resolve_dependency(connection, step, each, steps_by_name, owner)
            ]
            scheduling = resolve_scheduling(step.requested, config)
            if config.quotas:
                scheduling = apply_quota(scheduling, step.requested, get_quota(config.quotas, owner), owner)
            bound.append(BoundStep(step, scheduling, edges))
    return bound


def _resolve_dependency(
    connection: StoreConnection,
    step: StepSpec,
    dependency: Dependency,
    steps_by_name: Mapping[str, tuple[int, StepSpec]],
    owner: str,
) -> list[Edge]:
    target = dependency.target
    with prefix_errors(f"--{dependency.option.replace('_', '-')} {target}"):
        if dependency.sibling:
            _reject_job_condition(dependency)
            return [_build_sibling_edge(step, dependency, *steps_by_name[target])]
        try:
            return list(_build_external_edges(connection, step, dependency, owner))
        except NotFoundError:
            if len(steps_by_name) == 1 or parse_selector(target).name is None:
                raise
            cause = make_unknown_name_error("step or job", target, steps_by_name.keys() - {step.name})
            raise NotFoundError(f"step {step.name}: {dependency.option}: {cause}") from None


def _reject_job_condition(dependency: Dependency) -> None:
    """Reject a condition that is defined for whole jobs only. The target is a step or a set of tasks."""
    if dependency.option == "after_first_start":
        raise InputError("it takes whole jobs; use after_start for a step or a task")


def _build_sibling_edge(step: StepSpec, dependency: Dependency, number: int, upstream: StepSpec) -> Edge:
    edge = Edge(dependency.option, _CONDITIONS[dependency.option], None, number, upstream.name)
    if dependency.option not in _ELEMENTWISE_OPTIONS:
        return edge
    return replace(edge, each=True, pairing=pair_sweeps(upstream.sweep, step.sweep, dependency.match))


def _build_external_edges(
    connection: StoreConnection, step: StepSpec, dependency: Dependency, owner: str
) -> Iterator[Edge]:
    option, condition = dependency.option, _CONDITIONS[dependency.option]
    job_ids, job_part = lookup.resolve_selector(connection, parse_selector(dependency.target), owner)
    # The store evaluates the condition "start" for steps only.
    if job_part == WHOLE_JOB and option not in _ELEMENTWISE_OPTIONS and condition != "start":
        yield from (Edge(option, condition, job, None, None) for job in job_ids)
        return
    _reject_job_condition(dependency)
    selections_by_job = [
        selections
        for _, selections in selection_reader.read_selected_jobs(
            connection, {job: [job_part] for job in job_ids}, Filters()
        )
    ]
    if not any(each.has_tasks() for selections in selections_by_job for each in selections):
        raise NotFoundError(f"there is no {dependency.target} to wait for: `farm status` lists the jobs")
    for selections in selections_by_job:
        if option in _ELEMENTWISE_OPTIONS and len(selections) > 1:
            raise InputError(f"that job has several steps; name one, as in {selections[0].step.selector}")
        yield from (_build_step_edge(step, dependency, each) for each in selections if each.has_tasks())


def _build_step_edge(step: StepSpec, dependency: Dependency, upstream: StepSelection) -> Edge:
    option, status = dependency.option, upstream.step.status
    edge = Edge(option, _CONDITIONS[option], upstream.job.status.job, upstream.step.number, status.name)
    if upstream.step.calls and (option in _ELEMENTWISE_OPTIONS or not upstream.has_all_points):
        raise InputError(f"its tasks are Python calls; wait for them all, with --after {edge.job}")
    if option in _ELEMENTWISE_OPTIONS:
        if not upstream.has_all_points:
            raise InputError("it pairs whole steps; leave the indices out")
        return replace(
            edge, each=True, pairing=pair_sweeps(upstream.detail.sweep, step.sweep, dependency.match)
        )
    if upstream.has_all_points:
        return edge
    if option == "after_fail" and sum(map(len, upstream.iter_points())) > 1:
        raise InputError("it takes a job, a step or a single task")
    pairing = pair_subset(upstream.iter_points(), len(step.sweep))
    return replace(edge, each=True, pairing=pairing, indices=upstream.job_parts[0].indices)
