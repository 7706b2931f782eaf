"""Job specifications: parsed and validated options, with the submitting process's context."""

import json
import os
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple, Unpack
lazy from graphlib import CycleError, TopologicalSorter

from farm.errors import InputError
from farm.model import limits
from farm.model.command.descriptors import STDIN_PATH, CapturedInputs, refuse_descriptor_paths, replace_path
from farm.model.command.launch import Launch
from farm.model.command.placeholders import compile_segments, get_placeholders, split_placeholders
from farm.model.hosts import check_name
from farm.model.job import context, option_parsers
from farm.model.job.options import OPTIONS, SCHEDULING_OPTIONS, SubmitOptions, parse_options
from farm.model.job.paths import assign_output_ownership, check_inputs, get_constant_directory
from farm.model.job.scheduling import merge_option_values
from farm.model.job.sweep_builder import SweepBuilder
from farm.model.selectors import MAIN_STEP, selects_by_name
from farm.model.sweep.axes import TableAxis
from farm.model.sweep.product import Sweep
from farm.model.values import format_names, prefix_errors, quote_value

DEPENDENCY_OPTIONS = (
    *("after", "after_any", "after_fail", "after_each", "after_each_any"),
    *("after_start", "after_first_start"),
)
_MAX_DESCRIPTOR_VALUES = 256
"""A longer list of values was not typed on a command line, so it has no process substitutions."""
type ParsedOptions = dict[str, Any]
"""Parsed options by name. The key `command` holds the argument list."""


class Dependency(NamedTuple):
    """A dependency of a step. `target` is a selector, or a step of the same job if `sibling` is set."""

    option: str
    target: str
    sibling: bool = False
    match: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class StepSpec:
    """A command, its sweep, and the scheduling options that were requested, before templates apply."""

    name: str
    launch: Launch
    sweep: Sweep
    requested: dict[str, Any]
    dependencies: tuple[Dependency, ...] = ()
    hold: bool = False
    begin: float | None = None
    canary: int | None = None
    begin_text: str | None = None


@dataclass(frozen=True, slots=True)
class JobSpec:
    """One submission. `steps` is in topological order, so each step follows its dependencies."""

    name: str
    steps: tuple[StepSpec, ...]
    environment: dict[str, str] = field(repr=False)
    umask: int
    node_prepare: Launch | None = None
    node_release: Launch | None = None
    hook_time: float = 600.0
    key: str | None = None
    skip_done: bool = False
    labels: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The data that was read from the submitter's descriptors, by digest."""
    submitter: context.Submitter = field(default_factory=context.get_submitter, repr=False)
    notify: list[str] = field(default_factory=list, repr=False)
    notify_on: list[str] = field(default_factory=lambda: ["end"])

    @classmethod
    def single(cls, command: Sequence[object] | None = None, **options: Unpack[SubmitOptions]) -> JobSpec:
        """Build a job with one step. If `options` has a script, `command` is the script's arguments."""
        return cls.from_parsed_options(parse_options(options) | parse_command(command), None)

    @classmethod
    def of_steps(cls, steps: Mapping[str, Mapping[str, Any]], **options: Unpack[SubmitOptions]) -> JobSpec:
        """Build a job from named `steps`, each a mapping of `command` and options.

        `options` holds the job's options and the defaults for all steps.
        """
        check_steps(steps)
        parsed = {}
        for name, raw_options in steps.items():
            with prefix_errors(f"step {name}"):
                step_options = {key: value for key, value in raw_options.items() if key != "command"}
                parsed[name] = parse_options(step_options) | parse_command(raw_options.get("command"))
        return cls.from_parsed_options(parse_options(options), parsed)

    @classmethod
    def from_parsed_options(
        cls, job_options: ParsedOptions, steps: Mapping[str, ParsedOptions] | None
    ) -> JobSpec:
        """Build a job from parsed options. If `steps` is None, `job_options` also defines the only step."""
        if "notify_on" in job_options and "notify" not in job_options:
            raise InputError("--notify-on requires a target; add --notify")
        origin = context.get_current_directory()
        has_prepare_hook, inputs = "node_prepare" in job_options, CapturedInputs()
        sweeps = SweepBuilder()
        if steps is None:
            options = {MAIN_STEP: job_options}
            specs = [
                _build_step(
                    MAIN_STEP, job_options, origin, (), inputs, sweeps, has_prepare_hook=has_prepare_hook
                )
            ]
        else:
            options, specs = {}, []
            for name, step_options in steps.items():
                with prefix_errors(f"step {name}"):
                    if misplaced := [
                        key for key in step_options if key != "command" and OPTIONS[key].scope == "job"
                    ]:
                        raise InputError(f"{misplaced[0]} belongs to the whole job; move it to the top")
                    options[name] = merge_options(job_options, step_options)
            for name in _sort_topologically(options):
                with prefix_errors(f"step {name}"):
                    specs.append(
                        _build_step(
                            name,
                            options[name],
                            origin,
                            steps,
                            inputs,
                            sweeps,
                            has_prepare_hook=has_prepare_hook,
                        )
                    )
        sweeps.check_options()
        if (total := sum(len(spec.sweep) for spec in specs)) > limits.TASKS_PER_JOB:
            raise InputError(f"the job has {total:,} tasks and may have {limits.TASKS_PER_JOB:,}; split it")
        assign_output_ownership(
            [(spec.launch, spec.sweep, options[spec.name].get("append", False)) for spec in specs]
        )
        hooks = [
            _build_hook(job_options, option, origin, specs) for option in ("node_prepare", "node_release")
        ]
        launches = [spec.launch for spec in specs] + [hook for hook in hooks if hook]
        clean = all(launch.clean_env for launch in launches)
        return cls(
            job_options.get("name")
            or (_get_default_name(specs[0].launch) if steps is None else specs[0].name),
            tuple(specs),
            context.select_basic_variables(os.environ) if clean else context.get_inherited_environment(),
            context.get_umask(),
            hooks[0],
            hooks[1],
            inputs=inputs.contents,
            **{
                name: job_options[name]
                for name in ("hook_time", "key", "skip_done", "labels", "notify", "notify_on")
                if name in job_options
            },
        )

    @property
    def warnings(self) -> list[str]:
        """Messages about input that is valid but probably a mistake."""
        messages = list(dict.fromkeys(message for step in self.steps for message in step.sweep.warnings))
        messages += filter(None, map(_find_undefined_parameter, self.steps))
        if not selects_by_name(self.name):
            messages.append(f"as a selector, the name {self.name} would mean other jobs; use this job's id")
        return messages

    def compute_digest(self) -> str:
        """Return the hash that `--key` compares. It excludes the inherited environment and the current time.

        Stored jobs keep their digests, so the hashed representation must not change.
        """
        steps = [
            (
                step.name,
                step.launch.to_dict(),
                step.sweep.to_dict()[0],
                step.requested,
                step.dependencies,
                step.hold,
                step.begin_text,
                step.canary,
            )
            for step in self.steps
        ]
        hooks = [hook and hook.to_dict() for hook in (self.node_prepare, self.node_release)]
        request = (self.name, steps, hooks, self.hook_time, self.skip_done, self.labels)
        return sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()


def parse_command(command: object) -> ParsedOptions:
    """Return parsed options that hold only `command`, or none if it is empty."""
    words = [] if command is None else option_parsers.parse_words(command)
    return {"command": words} if words else {}


def check_steps(steps: object) -> None:
    """Reject `steps` unless it maps valid step names to mappings."""
    if not isinstance(steps, Mapping) or not 0 < len(steps) <= limits.STEPS_PER_JOB:
        raise InputError(
            f"a job has from 1 to {limits.STEPS_PER_JOB:,} steps, each under its name: [steps.NAME]"
        )
    for name, step in steps.items():
        if re.search(r"(^|\.)[0-9][0-9-]*$", check_name("step", name)):
            raise InputError(
                f"the step name {quote_value(name)} ends like a job's id or a task's index; "
                "end it in a letter"
            )
        if not isinstance(step, Mapping):
            raise InputError(
                f"step {name} is {quote_value(step)}; give it a table of options, with command or shell"
            )


def merge_options(base: ParsedOptions, overrides: ParsedOptions) -> ParsedOptions:
    """Return `base` updated with `overrides`. Dependencies are concatenated, so that none is lost."""
    result = merge_option_values(base, overrides)
    for name in DEPENDENCY_OPTIONS:
        if name in base and name in overrides:
            result[name] = base[name] + overrides[name]
    return result


def _build_step(
    name: str,
    options: ParsedOptions,
    origin: str,
    siblings: Container[str],
    inputs: CapturedInputs,
    sweeps: SweepBuilder,
    *,
    has_prepare_hook: bool,
) -> StepSpec:
    sweep = sweeps.build_sweep(name, options, get_constant_directory(options.get("cwd"), origin))
    launch = Launch.from_options(options, origin, sweep)
    _capture_inputs(launch, sweep, inputs)
    match = tuple(options.get("match", ()))
    dependencies = tuple(
        Dependency(option, target, target in siblings, match if option == "after_each" else ())
        for option in DEPENDENCY_OPTIONS
        for target in dict.fromkeys(options.get(option, ()))
    )
    if len(dependencies) > limits.DEPENDENCIES_PER_STEP:
        raise InputError(f"more than {limits.DEPENDENCIES_PER_STEP:,} dependencies; name them by a pattern")
    if match and "after_each" not in options:
        raise InputError("--match requires --after-each; add that option or omit --match")
    begin, begin_text = options.get("begin", (None, None))
    hold = options.get("hold", False)
    if not (
        dependencies or has_prepare_hook
    ):  # A dependency or the prepare hook may still create these paths.
        check_inputs(launch)
    requested = {key: value for key, value in options.items() if key in SCHEDULING_OPTIONS}
    return StepSpec(
        name, launch, sweep, requested, dependencies, hold, begin, options.get("canary"), begin_text
    )


def _capture_inputs(launch: Launch, sweep: Sweep, inputs: CapturedInputs) -> None:
    """Read the descriptors that `launch` names, and record their digests in it."""
    # A dialect turns a command into a script that has no name.
    generated_script = b"" if launch.script_name else launch.script or b""
    refuse_descriptor_paths([launch.shell or "", os.fsdecode(generated_script)], "the shell line")
    for axis in sweep.axes:
        if isinstance(axis, TableAxis) and axis.count <= _MAX_DESCRIPTOR_VALUES:
            for name in axis.names:
                refuse_descriptor_paths(axis.iter_column(name), f"the values of {name}")
    launch.input_digests = inputs.capture_words([*launch.command, *launch.env.values()])
    removed_paths = dict.fromkeys(launch.input_digests, "")
    refuse_descriptor_paths((replace_path(word, removed_paths) for word in launch.command), "a longer word")
    if digest := inputs.capture_stdin(launch.stdin):
        launch.stdin, launch.stdin_digest = STDIN_PATH, digest


def _find_undefined_parameter(step: StepSpec) -> str | None:
    """Return a warning if the command reads a FARM_PARAM_ variable that the sweep does not define.

    The shell expands it to an empty string, which would hide a misread table header.
    """
    launch, names = step.launch, step.sweep.names
    text = launch.text + os.fsdecode(launch.script or b"") if names else ""
    for name in re.findall(r"\$\{?FARM_PARAM_(\w++)(?!:?[-=+?])", text):
        if name not in names:
            return f"$FARM_PARAM_{name} will be empty, since the parameters are {format_names(names)}"
    return None


def _sort_topologically(steps: Mapping[str, ParsedOptions]) -> list[str]:
    """Return the names of `steps` in topological order. An order that is already valid is kept."""
    graph = {
        name: [
            target for option in DEPENDENCY_OPTIONS for target in options.get(option, ()) if target in steps
        ]
        for name, options in steps.items()
    }
    indices = {name: index for index, name in enumerate(graph)}
    if all(indices[target] < indices[name] for name, targets in graph.items() for target in targets):
        return list(graph)
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise InputError(f"the step dependencies form a cycle ({cycle}); remove a dependency") from None


def _build_hook(
    job_options: ParsedOptions, option: str, origin: str, steps: Sequence[StepSpec]
) -> Launch | None:
    """Build the node prepare or node release hook. It gets the `--env` values that have no placeholder."""
    if option not in job_options:
        return None
    env = job_options.get("env", {})
    if sweeps := [step.sweep for step in steps if step.sweep.is_sweep]:
        names = [name for sweep in sweeps for name in sweep.names]
        values = ((name, _expand_constant(value, names)) for name, value in env.items())
        env = {name: value for name, value in values if value is not None}
    options = {"shell": job_options[option], "env": env, "clean_env": job_options.get("clean_env", False)}
    return Launch.from_options(options, origin, Sweep())


def _expand_constant(text: str, names: Sequence[str]) -> str | None:
    """Return `text` with its brace escapes removed, or None if it has a placeholder."""
    try:
        segments = split_placeholders(text, names)
    except InputError:
        return text  # No step with a sweep uses this value, or it would have been rejected.
    return None if get_placeholders(segments) else compile_segments(segments)({})


def _get_default_name(launch: Launch) -> str:
    if launch.script_digest:
        program = launch.script_name or "script"
    elif launch.shell is not None:
        program = next((word for word in launch.shell.split() if "=" not in word), "").strip("\"'();")
    else:
        program = launch.command[0]
    name = "".join(filter(str.isprintable, os.path.basename(program)))
    return name[: limits.NAME_LENGTH] or "job"
