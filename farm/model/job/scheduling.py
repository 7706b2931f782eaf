"""Resolve a step's scheduling options from the requested options and the configured templates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Unpack

from farm.errors import InputError
from farm.model import limits
from farm.model.job.option_parsers import UNTAGGED
from farm.model.job.options import OPTIONS, SCHEDULING_OPTIONS, SubmitOptions, parse_options
from farm.model.states import format_signal
from farm.model.units import format_exact_duration, format_exact_size
from farm.model.values import format_names, make_unknown_name_error

type RequestedOptions = dict[str, Any]
"""Parsed options by name."""
LIMITABLE_OPTIONS = ("cpus", "mem", "gpus", "resource", "time", "grace", "priority", "max_running", "retries")
"""The options that a template can limit."""
_MAPPING_OPTIONS = ("env", "resource", "per_node", "labels", "notes")
_REFINEMENTS = {"cpus": "max_cpus", "mem": "mem_per_cpu"}
"""Setting one of these options to a fixed amount removes the option that makes it variable."""
_UNLIMITED_BY_DEFAULT = ("mem", "time", "max_running")
"""The options that are unlimited when unset, so a template's limit becomes their default."""
_ESCALATION_OPTIONS = {"mem": "max_mem", "time": "max_time"}
_CONVERTED_OPTIONS = frozenset(["resource", "node", "group", "per_node", "no_rerun", "template", "notes"])
"""The options that do not map to a SchedulingOptions field of the same name and value."""


@dataclass(frozen=True, slots=True)
class Template:
    """A job template: default values, required values and upper limits, each as parsed options by name."""

    default: RequestedOptions = field(default_factory=dict)
    require: RequestedOptions = field(default_factory=dict)
    limit: RequestedOptions = field(default_factory=dict)


class TemplateSource(Protocol):
    """The part of `Config` that this module reads. `Config` imports this module to validate templates."""

    @property
    def templates(self) -> Mapping[str, Template]: ...


@dataclass(frozen=True, slots=True)
class SchedulingOptions:
    """A step's resources, placement, order and failure handling, with templates applied."""

    cpus: int = 1
    mem: int = 0
    gpus: float = 0
    resources: dict[str, int] = field(default_factory=dict)
    exclusive: bool = False
    spread: bool = False
    nodes: tuple[str, ...] = ()
    """The allowed nodes. If it is empty, all nodes are allowed."""
    groups: tuple[tuple[str, ...], ...] = ()
    """A node must be in at least one group of every clause."""
    exclude: tuple[str, ...] = ()
    per_node: int | None = None
    tags: dict[str, int] = field(default_factory=dict)
    time: float | None = None
    grace: float = 10.0
    warn_signal: tuple[int, float] | None = None
    priority: int = 0
    max_running: int | None = None
    retries: int = 0
    rerun: bool = True
    max_failures: int | None = None
    requeue_codes: tuple[int, ...] = ()
    hold_codes: tuple[int, ...] = ()
    warn_only: str | None = None
    stop_signal: int | None = None
    preemptible: bool = False
    max_mem: int = 0
    max_time: float = 0
    """The limits up to which `mem` and `time` are doubled for a task that exceeds them. Zero disables it."""
    max_cpus: int | None = None
    mem_per_cpu: int = 0
    """It applies only if the node decides the CPU count, through `max_cpus` or `exclusive`."""
    reserved_mem: int = 0
    cpu_time: float | None = None

    @property
    def required_mem(self) -> int:
        """The memory that must be free on a node for a task to start."""
        return max(self.mem, self.reserved_mem)

    def apply_allocation(self, cpus: int, node_mem: int) -> SchedulingOptions:
        """Return these options with the memory limit of a task that was allocated `cpus` CPUs."""
        if not self.mem_per_cpu:
            return self
        return replace(self, mem=min(node_mem, max(self.mem, self.mem_per_cpu * cpus)))

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        return {name: _convert_sequences(getattr(self, name), list) for name in self.__slots__}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> SchedulingOptions:
        """Invert `to_dict`."""
        return cls(**{name: _convert_sequences(value, tuple) for name, value in data.items()})


def _convert_sequences(value: Any, sequence_type: type) -> Any:
    return (
        sequence_type(_convert_sequences(item, sequence_type) for item in value)
        if isinstance(value, list | tuple)
        else value
    )


def merge_option_values(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> RequestedOptions:
    """Return `base` updated with `overrides`. Options whose values are mappings are merged by key."""
    result = {**base, **overrides}
    for name, refinement in _REFINEMENTS.items():
        if name in overrides and refinement not in overrides:
            result.pop(refinement, None)
    for name in _MAPPING_OPTIONS:
        if name in base and name in overrides:
            result[name] = base[name] | overrides[name]
    return result


def apply_alterations(requested: Mapping[str, Any], **options: Unpack[SubmitOptions]) -> RequestedOptions:
    """Return `requested` updated with the `options` of `farm alter` or `farm retry`."""
    changes = parse_options(options)
    for name in changes:
        if not OPTIONS[name].alterable:
            raise InputError(f"{_format_flag(name)} cannot be changed after submission; submit a new job")
    return merge_scheduling_changes(requested, changes)


def merge_scheduling_changes(requested: Mapping[str, Any], changes: Mapping[str, Any]) -> RequestedOptions:
    """Return `requested` updated with the scheduling options among the parsed `changes`."""
    # A new limit above the old maximum ends the escalation.
    superseded = [
        maximum
        for option, maximum in _ESCALATION_OPTIONS.items()
        if option in changes and (changes[option] or math.inf) > (requested.get(maximum) or 0)
    ]
    requested = {name: value for name, value in requested.items() if name not in superseded}
    return merge_option_values(
        requested, {name: value for name, value in changes.items() if name in SCHEDULING_OPTIONS}
    )


def resolve_scheduling(requested: Mapping[str, Any], config: TemplateSource) -> SchedulingOptions:
    """Apply the requested template and the template named `default` to `requested`."""
    template_name = requested.get("template")
    if template_name is not None and template_name != "default" and template_name not in config.templates:
        raise make_unknown_name_error("template", template_name, config.templates)
    templates = [(name, config.templates[name]) for name in _get_template_names(requested, config)]
    values = dict(requested)
    for name, template in templates:
        for option, required in template.require.items():
            if option not in ("node", "group", "exclude"):
                values[option] = _apply_requirement(option, values.get(option), required, name)
    for _, template in templates:
        values = merge_option_values(template.default, values)
    for name, template in templates:
        _apply_placement(values, template.require, name)
    for option in _UNLIMITED_BY_DEFAULT:
        maximums = [template.limit[option] for _, template in templates if template.limit.get(option)]
        if maximums and not values.get(option):
            values[option] = min(maximums)
    for name, template in templates:
        _check_limits(values, template.limit, name)
        _limit_variable_amounts(values, template.limit | template.require, name)
    _resolve_escalation(values, requested, config)
    if "warn_signal" in requested and "time" not in values:
        raise InputError("--warn-signal requires a time limit; add --time")
    if values.get("preemptible"):
        _check_preemptible(values)
    return _build_scheduling_options(values)


def _check_preemptible(values: RequestedOptions) -> None:
    if values.get("no_rerun"):
        raise InputError("--preemptible tasks are requeued, which --no-rerun forbids; leave one of them out")
    if values.get("grace", 0) > limits.PREEMPTIBLE_GRACE_SECONDS:
        maximum = format_exact_duration(limits.PREEMPTIBLE_GRACE_SECONDS)
        raise InputError(f"--preemptible limits --grace to {maximum}; request at most that")


def get_template_limit(option: str, requested: Mapping[str, Any], config: TemplateSource) -> float:
    """Return the maximum `mem` or `time` that the step's templates allow, or infinity."""
    templates = [config.templates[name] for name in _get_template_names(requested, config)]
    maximums = (rules.get(option) for template in templates for rules in (template.limit, template.require))
    return float(min(filter(None, maximums), default=math.inf))


def _resolve_escalation(
    values: RequestedOptions, requested: Mapping[str, Any], config: TemplateSource
) -> None:
    """Validate a requested `max_mem` or `max_time`, and reduce one from a template to what is applicable."""
    for option, maximum_option in _ESCALATION_OPTIONS.items():
        initial, maximum = values.get(option), values.pop(maximum_option, None)
        if not maximum:
            continue
        limit = get_template_limit(option, requested, config)
        if maximum_option in requested:
            flag, maximum_flag = _format_flag(option), _format_flag(maximum_option)
            if not initial:
                raise InputError(f"{maximum_flag} requires the first attempt's limit; add {flag}")
            if maximum < initial:
                initial_text = format_option_value(option, initial)
                raise InputError(f"{maximum_flag} is below {flag} {initial_text}; request at least that")
            if maximum > limit:
                limit_text = format_option_value(option, type(maximum)(limit))
                raise InputError(
                    f"a template limits {flag} to {limit_text}; request at most that as {maximum_flag}"
                )
        if initial:
            values[maximum_option] = type(maximum)(min(maximum, limit))


def _get_template_names(requested: Mapping[str, Any], config: TemplateSource) -> list[str]:
    names = dict.fromkeys((requested.get("template", ""), "default"))
    return [name for name in names if name in config.templates]


def format_option_value(option: str, value: Any) -> Any:
    """Convert the parsed `value` of `option` back to its TOML form."""
    if option in ("mem", "max_mem"):
        return format_exact_size(value)
    if option in ("time", "max_time", "grace"):
        return format_exact_duration(value)
    if option == "warn_signal":
        return f"{format_signal(value[0])}@{format_exact_duration(value[1])}"
    if option == "group":
        return ["|".join(clause) for clause in value]
    if option == "per_node":
        return [f"{tag}={count}" if tag else count for tag, count in value.items()]
    return "*" if option in ("node", "exclude") and not value else value


def _format_flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _apply_requirement(option: str, requested: Any, required: Any, template: str) -> Any:
    """Return the value that satisfies `required`. Only a stricter `per_node` limit may differ from it."""
    if option == "per_node":
        requested = requested or {}
        return requested | {tag: min(count, requested.get(tag, count)) for tag, count in required.items()}
    if option == "resource":
        requested = requested or {}
        if all(requested.get(name, count) == count for name, count in required.items()):
            return requested | required
    elif requested is None or requested is False or requested == required:
        return required
    required_text = format_option_value(option, required)
    raise InputError(
        f"template {template} requires {option} = {required_text}; leave {_format_flag(option)} out"
    )


def _apply_placement(values: RequestedOptions, require: Mapping[str, Any], template: str) -> None:
    for option in ("group", "exclude"):
        values[option] = [*values.get(option, ()), *require.get(option, ())]
    if allowed := require.get("node"):
        allowed_nodes = set(allowed).intersection(values.get("node") or allowed)
        if not allowed_nodes:
            raise InputError(
                f"template {template} allows only the nodes {format_names(allowed)}; request one of those"
            )
        values["node"] = list(allowed_nodes)


def _check_limits(values: RequestedOptions, limit: Mapping[str, Any], template: str) -> None:
    for option, maximum in limit.items():
        if option == "resource":
            exceeded = [
                f"{name}={count}"
                for name, count in maximum.items()
                if values.get(option, {}).get(name, 0) > count
            ]
        else:
            if option == "grace" and option not in values:
                values[option] = min(maximum, SchedulingOptions().grace)
            if option == "priority" and option not in values:
                values[option] = min(maximum, 0)
            exceeded = [format_option_value(option, maximum)] if values.get(option, 0) > maximum else []
        if exceeded:
            raise InputError(
                f"template {template} limits {_format_flag(option)} to {exceeded[0]}; request at most that"
            )


def _limit_variable_amounts(values: RequestedOptions, limit: Mapping[str, Any], template: str) -> None:
    """Keep the amounts that are decided at allocation within a template's limits."""
    if "max_cpus" in values and "cpus" in limit:
        values["max_cpus"] = min(values["max_cpus"], limit["cpus"])
    if not (max_mem := limit.get("mem")):
        return
    mem_per_cpu = values.get("mem_per_cpu")
    if values.get("reserved_mem", 0) > max_mem or (mem_per_cpu and values.get("exclusive")):
        raise InputError(
            f"template {template} limits --mem to {format_exact_size(max_mem)}; "
            "request a total of at most that"
        )
    if mem_per_cpu and "max_cpus" in values:
        values["max_cpus"] = min(values["max_cpus"], max_mem // mem_per_cpu)


def _build_scheduling_options(values: RequestedOptions) -> SchedulingOptions:
    if values.get("max_cpus", 0) <= values.get("cpus", 1):
        values.pop("max_cpus", None)
        if not values.get("exclusive"):
            values.pop("mem_per_cpu", None)
    exclude = set(values.get("exclude", ()))
    nodes = set(values.get("node", ()))
    if nodes and nodes <= exclude:
        raise InputError(
            f"every allowed node ({format_names(sorted(nodes))}) is also excluded; change --node or --exclude"
        )
    if "time" not in values:
        values.pop("warn_signal", None)
    tags = dict(values.get("per_node", {}))
    data = {name: value for name, value in values.items() if name not in _CONVERTED_OPTIONS}
    data |= {
        "resources": {name: count for name, count in values.get("resource", {}).items() if count},
        "nodes": sorted(nodes - exclude),
        "groups": sorted({tuple(clause) for clause in values.get("group", ())}),
        "exclude": sorted(exclude),
        "per_node": tags.pop(UNTAGGED, None),
        "tags": tags,
        "rerun": not values.get("no_rerun"),
    }
    return SchedulingOptions.from_dict(data)
