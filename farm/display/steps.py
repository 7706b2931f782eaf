"""Describe a step's command and scheduling options, for dry runs, `farm show` and the monitor."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence

from farm.display.text import escape_control_characters, format_count, format_pairs
from farm.display.warnings import print_warning
from farm.model.job.spec import JobSpec
from farm.model.quotas import format_amount
from farm.model.states import format_signal
from farm.model.sweep.indices import IndexSet
from farm.model.sweep.product import Sweep
from farm.model.units import format_duration, format_size
lazy from farm.model.command.launch import SHELL, Invocation, Launch
lazy from farm.model.job.scheduling import SchedulingOptions
lazy from farm.model.records import StepPreview
lazy from farm.model.sweep.axes import group_into_ranges

type Detail = tuple[str, object]
"""A label and its value."""


class SourceText(str):
    """A detail's value whose line breaks are printed as such, not as escapes."""

    __slots__ = ()


def write_details(heading: str, details: Iterable[Detail]) -> None:
    """Print `heading` and one labelled line for each of `details` that has a value."""
    print(escape_control_characters(heading))
    for label, value in details:
        if value not in (None, ""):
            is_source = isinstance(value, SourceText)
            lines = str(value).strip("\n").expandtabs().split("\n") if is_source else [str(value)]
            text = f"\n{'':15}".join(map(escape_control_characters, lines))
            print(f"  {escape_control_characters(label):<12} {text}")


def write_preview(spec: JobSpec, previews: Sequence[StepPreview]) -> None:
    """Print the result of a dry run of `spec`."""
    total = sum(preview.total for preview in previews)
    print(
        escape_control_characters(
            f"Job {spec.name} would have {format_count(total, 'task')}. Nothing was submitted."
        )
    )
    for warning in [*spec.warnings, *(warning for preview in previews for warning in preview.warnings)]:
        print_warning(warning)
    for title, hook in ("Node prepare", spec.node_prepare), ("Node release", spec.node_release):
        if hook:
            write_details(title, [("command", SourceText(hook.text))])
    if spec.labels:
        write_details("Labels", list(spec.labels.items()))
    steps = {step.name: step for step in spec.steps}
    for preview in previews:
        step = steps[preview.name]
        after = [(dependency.option, dependency.target) for dependency in step.dependencies]
        details = [
            describe_environment(step.launch),
            *describe_scheduling(preview.terms),
            *describe_dependencies(after),
        ]
        if spec.skip_done:
            details.append(
                ("skip done", f"{preview.reused:,} reused, {preview.total - preview.reused:,} to run")
            )
            details += _format_run_reasons(step.sweep, preview.run_reasons)
        if step.canary:
            details.append(("canary", f"{format_count(step.canary, 'task')} first"))
        print()
        write_details(f"Step {preview.name}: {format_count(preview.total, 'task')}", details)
        samples = [("First task", 0, preview.first), ("Last task", preview.total - 1, preview.last)]
        for title, ordinal, invocation in samples if preview.total > 1 else [("Its task", 0, preview.first)]:
            index, params = step.sweep.get_point(ordinal)
            write_details(
                f"{title}, index {index}",
                [("parameters", format_pairs(params)), *describe_invocation(invocation)],
            )


def _format_run_reasons(sweep: Sweep, run_reasons: Mapping[str, Sequence[int]]) -> Iterator[Detail]:
    for reason, ordinals in run_reasons.items():
        if sweep.array is not None and sweep.names:
            # An index identifies a task only together with its parameters.
            for index, params in map(sweep.get_point, ordinals):
                yield "to run", f"index {index}, {format_pairs(params)}: {reason}"
        else:
            indices = IndexSet(group_into_ranges(sweep.get_point(ordinal)[0] for ordinal in ordinals))
            yield "to run", f"index {indices}: {reason}"


def describe_invocation(invocation: Invocation) -> Iterator[Detail]:
    *program, last_word = invocation.argv
    if tuple(program) == SHELL and "\n" in last_word:
        # Quoting would change a script that contains single quotes beyond recognition.
        yield "shell", shlex.join(program)
        yield "command", SourceText(last_word)
    else:
        yield "command", SourceText(shlex.join(invocation.argv))
    yield from describe_paths(invocation)


def describe_paths(command: Invocation | Launch) -> Iterator[Detail]:
    yield "directory", command.cwd
    yield "stdin", command.stdin
    yield "stdout", command.stdout
    yield "stderr", command.stderr
    yield from (("input file", path) for path in command.input_files)
    yield from (("output file", path) for path in command.output_files)


def describe_environment(launch: Launch) -> Detail:
    """List the names of the variables that `launch` sets. The values may be secrets and are omitted."""
    names = f"sets {', '.join(launch.env)}" if launch.env else ""
    return "environment", "; ".join(filter(None, ["clean" if launch.clean_env else "", names]))


def describe_dependencies(after: Sequence[tuple[str, str]]) -> Iterator[Detail]:
    return ((option.replace("_", " "), target) for option, target in after)


def describe_scheduling(scheduling: SchedulingOptions) -> Iterator[Detail]:
    """Describe the options in `scheduling` by topic, omitting those that are unset."""
    warn_signal = scheduling.warn_signal
    topics: dict[str, list[object]] = {
        "resources": [
            format_count(scheduling.cpus, "CPU"),
            scheduling.max_cpus and "more if free",
            scheduling.mem and f"{format_size(scheduling.mem)} of memory",
            scheduling.mem_per_cpu and f"{format_size(scheduling.mem_per_cpu)} per allocated CPU",
            scheduling.reserved_mem and f"{format_size(scheduling.reserved_mem)} of memory reserved",
            scheduling.cpu_time and f"at most {format_duration(scheduling.cpu_time)} of CPU time",
            scheduling.gpus and format_amount("gpus", scheduling.gpus),
            format_pairs(scheduling.resources),
            scheduling.time and f"at most {format_duration(scheduling.time)}",
            warn_signal
            and f"{format_signal(warn_signal[0])} {format_duration(warn_signal[1])} before the end",
        ],
        "placement": [
            scheduling.nodes and f"on {' or '.join(scheduling.nodes)}",
            *(f"in group {' or '.join(clause)}" for clause in scheduling.groups),
            scheduling.exclude and f"not on {' or '.join(scheduling.exclude)}",
            scheduling.exclusive and "alone on its node",
            scheduling.spread and "spread",
            scheduling.preemptible and "preemptible",
            scheduling.per_node and f"{scheduling.per_node} per node",
            scheduling.tags and f"{format_pairs(scheduling.tags)} per node",
        ],
        "order": [
            scheduling.priority and f"priority {scheduling.priority}",
            scheduling.max_running and f"at most {scheduling.max_running:,} running",
        ],
        "on failure": [
            scheduling.retries and f"retried up to {format_count(scheduling.retries, 'time')}",
            scheduling.max_mem and f"memory doubled up to {format_size(scheduling.max_mem)}",
            scheduling.max_time and f"time doubled up to {format_duration(scheduling.max_time)}",
            not scheduling.rerun and "never rerun",
            scheduling.max_failures is not None and f"max failures {scheduling.max_failures:,}",
        ],
    }
    return ((topic, ", ".join(str(part) for part in parts if part)) for topic, parts in topics.items())
