"""Apply the options of `farm resubmit` to the specification of an earlier job."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from farm.errors import InputError
from farm.model.job.options import RESUBMIT_OPTIONS, parse_options
from farm.model.job.scheduling import merge_scheduling_changes
from farm.model.job.spec import DEPENDENCY_OPTIONS, Dependency, JobSpec, StepSpec

_JOB_OPTIONS = ("name", "key", "skip_done", "notify", "notify_on")


def _override_step(step: StepSpec, options: Mapping[str, Any]) -> StepSpec:
    """New dependencies replace those on other jobs, and keep those within the job."""
    dependencies = step.dependencies
    if added := [Dependency(name, target) for name in DEPENDENCY_OPTIONS for target in options.get(name, ())]:
        dependencies = (*(each for each in dependencies if each.sibling), *added)
    begin, begin_text = options.get("begin", (None, None))
    return replace(
        step,
        requested=merge_scheduling_changes(step.requested, options),
        dependencies=dependencies,
        hold=options.get("hold", False),
        begin=begin,
        begin_text=begin_text,
        canary=options.get("canary", step.canary),
    )


def override_spec(spec: JobSpec, values: Mapping[str, Any]) -> JobSpec:
    """Return `spec` with the unparsed options `values`, which must be in RESUBMIT_OPTIONS."""
    options = parse_options(values)
    if fixed := sorted(options.keys() - RESUBMIT_OPTIONS):
        raise InputError(f"a resubmitted job keeps its {fixed[0]}; to change it, submit a new job")
    if "notify_on" in options and not options.get("notify", spec.notify):
        raise InputError("--notify-on requires a target; add --notify")
    steps = tuple(_override_step(step, options) for step in spec.steps)
    return replace(spec, steps=steps, **{name: options[name] for name in _JOB_OPTIONS if name in options})
