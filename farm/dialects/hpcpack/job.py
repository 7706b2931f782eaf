"""Translate HPC Pack's job XML. Each Task element becomes a step."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

from farm.dialects.builder import JobBuilder, make_ignored_label
from farm.dialects.hpcpack import document
from farm.dialects.hpcpack import task as tasks
from farm.dialects.hpcpack.document import Element
from farm.dialects.prologue import PROLOGUE_VARIABLE
from farm.dialects.site import Site, UnitParsers, make_multi_node_error
from farm.errors import InputError
from farm.model import limits
from farm.model.command.launch import Launch
from farm.model.job.options import OPTIONS, parse_options
from farm.model.job.spec import JobSpec, check_steps, merge_options
from farm.model.sweep.product import Sweep
from farm.model.values import make_unknown_name_error, parse_integer, prefix_errors, quote_value

_PRIORITIES = {"lowest": 0, "belownormal": 1000, "normal": 2000, "abovenormal": 3000, "highest": 4000}
_ALL_NODES_GROUPS = ("computenodes", "linuxnodes")
_HOOKS = {"nodeprep": "node_prepare", "noderelease": "node_release"}
_RUN_HISTORY_ATTRIBUTES = re.compile(
    "version|(|parentjob|nice|task|job)id|(|previous)state|(submit|create|start|end|change)time|owner|"
    "username|error(code|message|params)|(|auto)requeuecount|jobtype|progress(|message)|pendingreason|"
    "exitcode"
)
_UNITS = UnitParsers(lambda text: parse_integer(text) << 20, parse_integer)
_UNLIMITED = 2**31 - 1


class _Step(NamedTuple):
    """A Task element and the unparsed farm options that it translates to."""

    element: Element
    options: dict[str, Any]


def load_job_xml(path: str, site: Site, overrides: Mapping[str, Any]) -> JobSpec:
    """Load the job file at `path`. `overrides` are farm options that take precedence over it."""
    with open(path, "rb") as file:
        content = file.read(limits.SCRIPT_BYTES + 1)
    with prefix_errors(path):
        return translate_job(
            document.parse_document(content), os.path.splitext(os.path.basename(path))[0], site, overrides
        )


def translate_job(job: Element, default_name: str, site: Site, overrides: Mapping[str, Any]) -> JobSpec:
    """Return the job specification for the root element `job`."""
    if job.name != "job":
        raise InputError(f"the root element is {quote_value(job.name)}, not Job")
    elements = job.find_all("Tasks", "Task")
    if len(elements) > limits.STEPS_PER_JOB:
        raise InputError(
            f"the job has more than {limits.STEPS_PER_JOB:,} tasks; use a sweep for similar tasks"
        )
    name, template = (
        overrides.get("name") or job.get("Name") or default_name,
        job.get("JobTemplate") or job.get("Template"),
    )
    env = {"CCP_JOBNAME": name, "CCP_JOBTEMPLATE": template or "Default", "CCP_JOBTYPE": "Batch"}
    env |= {"CCP_CLUSTER_NAME": "farm"} | tasks.get_variables(job)
    job_options: dict[str, Any] = {"name": name}
    job_builder = _translate_job_options(job, site, template)
    steps: dict[str, _Step] = {}
    hook_env: dict[str, dict[str, str]] = {}
    for number, task in enumerate(elements, 1):
        with prefix_errors(f"task {number}"):
            task_env, label = env | {"CCP_TASKID": str(number)}, task.get("Name")
            if option := _HOOKS.get(tasks.get_task_type(task)):
                if option in job_options:
                    raise InputError(
                        "a job has one NodePrep and one NodeRelease at most; join their commands"
                    )
                hook_env[option] = task_env | tasks.get_variables(task)
                job_options[option] = tasks.build_hook_command(task, hook_env[option])
                job_options["hook_time"] = (
                    max(job_options.get("hook_time") or 0, _parse_runtime(task) or 0) or None
                )
                continue
            scheduling = _translate_task_options(job, task, site, job_builder)
            task_env["CCP_RUNTIME"] = str(scheduling.get("time") or _UNLIMITED)
            task_env |= {
                "CCP_EXCLUSIVE": str(scheduling["exclusive"]),
                "CCP_RERUNNABLE": str(not scheduling["no_rerun"]),
            }
            launch_options = tasks.build_launch_options(task, task_env, job.get("JobValidExitCodes"))
            steps[_make_step_name(label, number, steps)] = _Step(task, scheduling | launch_options)
    if not steps:
        raise InputError("the job has no basic or sweep task; add one under Tasks")
    _add_dependencies(job, steps)
    job_options["labels"] = {"dialect": "hpcpack"} | _list_ignored_attributes(
        job, elements, job_builder, list(steps.values())
    )
    check_steps({step: {} for step in steps})
    parsed_overrides = parse_options(overrides)
    step_overrides = {key: value for key, value in parsed_overrides.items() if OPTIONS[key].scope == "step"}
    step_options = {
        step: merge_options(parse_options(options), step_overrides) for step, (_, options) in steps.items()
    }
    spec = JobSpec.from_parsed_options(
        merge_options(
            parse_options(job_options),
            {key: value for key, value in parsed_overrides.items() if key not in step_overrides},
        ),
        step_options,
    )
    hooks: dict[str, Any] = {
        option: _add_hook_variables(getattr(spec, option), variables | parsed_overrides.get("env", {}))
        for option, variables in hook_env.items()
        if option not in parsed_overrides
    }
    return replace(spec, **hooks)


def _add_hook_variables(hook: Launch, env: Mapping[str, str]) -> Launch:
    options = parse_options(
        {
            "shell": hook.shell,
            "env": {**env, PROLOGUE_VARIABLE: tasks.NODE_PROLOGUE},
            "clean_env": hook.clean_env,
        }
    )
    return Launch.from_options(options, hook.origin, Sweep())


def _make_step_name(label: str, number: int, used_names: Mapping[str, object]) -> str:
    name = re.sub(r"[^A-Za-z0-9_]+", "-", label).strip("-")[:100]
    name = name if re.match("[A-Za-z_]", name) else f"task{name or number}"
    while name in used_names:
        name += f"-{number}"
    return name


def _parse_runtime(element: Element) -> int | None:
    """Return the time limit in seconds, from RuntimeSeconds or the legacy `[[days:]hours:]minutes`."""
    seconds, text = element.get_integer("RuntimeSeconds"), element.get("Runtime")
    if text.lower() not in ("", "infinite"):
        if text.count(":") > 2:
            raise InputError(f"Runtime {quote_value(text)} is not [[days:]hours:]minutes")
        parts = zip(reversed(text.split(":")), (60, 3600, 86_400), strict=False)
        seconds = sum(parse_integer(part) * unit for part, unit in parts)
    return seconds if 0 < seconds < _UNLIMITED else None


def _apply_groups(builder: JobBuilder, site: Site, names: list[str], operation: str) -> None:
    canonical_names = {name.lower(): name for name in (*site.groups, *site.config.queues)} if names else {}
    groups = [
        canonical_names.get(name.lower(), "all" if name.lower() in _ALL_NODES_GROUPS else name)
        for name in names
    ]
    if operation in ("uniform", "1") and len(groups) > 1:
        raise InputError("NodeGroupOp=Uniform is not supported; name one group, or use Union")
    if operation not in ("", "intersect", "0", "uniform", "1", "union", "2"):
        raise make_unknown_name_error("NodeGroupOp", operation, ["intersect", "union"])
    for clause in [groups] if groups and operation in ("union", "2") else ([group] for group in groups):
        site.apply_feature(builder, clause)


def _normalize_node_names(site: Site, names: list[str]) -> list[str]:
    """Match `names` to known nodes, ignoring case. Unknown names are returned unchanged."""
    canonical_names = {name.lower(): name for name in site.find_hosts(["*"])} if names else {}
    return [canonical_names.get(name.lower(), name) for name in names]


def _apply_nodes(builder: JobBuilder, site: Site, names: list[str]) -> None:
    if names:
        site.apply_hosts(builder, _normalize_node_names(site, names))


def _translate_job_options(job: Element, site: Site, template: str) -> JobBuilder:
    builder = JobBuilder("hpcpack")
    if job.get_boolean("RunUntilCanceled"):
        raise InputError(
            "RunUntilCanceled keeps nodes for tasks added later, which farm does not do; remove it"
        )
    if template.lower() not in ("", "default"):
        canonical_names = {name.lower(): name for name in site.config.templates} | site.config.queues
        builder.options["template"] = canonical_names.get(
            template, canonical_names.get(template.lower(), template)
        )
    _apply_groups(builder, site, job.get_list("NodeGroups"), job.get("NodeGroupOp").lower())
    _apply_nodes(builder, site, job.get_list("RequestedNodes"))
    builder.append_option("exclude", *_normalize_node_names(site, job.get_list("ExcludedNodes")))
    bounds = [
        (job.get_integer(f"Min{suffix}"), job.get_integer(f"Max{suffix}") or _UNLIMITED)
        for suffix in ("CoresPerNode", "Memory")
    ]
    if any(low > 1 or high < _UNLIMITED for low, high in bounds):
        sizes = {node.name: (node.slots, node.mem >> 20) for node in site.nodes}
        suitable_nodes = [
            name
            for name, capacity in sizes.items()
            if all(low <= amount <= high for amount, (low, high) in zip(capacity, bounds, strict=True))
        ]
        if not suitable_nodes:
            raise InputError("no node has the cores and memory that the job requires; see `farm nodes`")
        site.apply_hosts(builder, suitable_nodes)
    level, expanded = job.get("Priority").lower() or "normal", job.get("ExpandedPriority")
    with prefix_errors("Priority"):
        rank = parse_integer(expanded or _PRIORITIES.get(level, level + "000" * (len(level) == 1)), 0, 4000)
    builder.options |= {
        "priority": (rank - 2000) // 2 or None,
        "retries": job.get_integer("TaskExecutionFailureRetryLimit") or None,
        "begin": _parse_hold_time(job.get("HoldUntil")),
        "after": [parse_integer(parent) for parent in job.get_list("ParentJobIds")],
    }
    return builder


def _parse_hold_time(text: str) -> datetime | str | None:
    with suppress(ValueError):
        timestamp = datetime.strptime(text, "%m/%d/%Y %I:%M:%S %p")
        return timestamp if timestamp.year > 1970 else None
    return text or None


def _translate_task_options(
    job: Element, task: Element, site: Site, job_builder: JobBuilder
) -> dict[str, Any]:
    options = {
        key: list(value) if isinstance(value, list) else value for key, value in job_builder.options.items()
    }
    builder = JobBuilder("hpcpack", options=options, ignored=job_builder.ignored)
    unit = (task.get("UnitType") or job.get("UnitType") or "core").lower()
    if unit not in ("core", "node", "gpu") or task.get_integer("MinSockets") > 1:
        raise InputError(
            f"farm counts cores, GPUs and whole nodes, not {quote_value(unit)} or sockets; use Core"
        )
    if task.get_integer("MinNodes") > 1 or len(task.get_list("RequiredNodes")) > 1:
        raise make_multi_node_error("the task")
    options["cpus"] = cpus = task.get_integer("MinCores") or 1
    if cpus > 1:
        site.require_one_node(cpus, f"MinCores={cpus}")
    options["gpus"] = task.get_integer("MinGpus", int(unit == "gpu")) or None
    options["exclusive"] = unit == "node" or task.get_boolean("IsExclusive") or job.get_boolean("IsExclusive")
    options["no_rerun"] = not task.get_boolean("IsRerunnable", True)
    options["time"] = min(filter(None, (_parse_runtime(task), _parse_runtime(job))), default=None)
    builder.require_memory(job.get_integer("EstimatedProcessMemory") << 20)
    if task.get_boolean("FailJobOnFailure") | job.get_boolean("FailOnTaskFailure"):
        options["max_failures"] = task.get_integer("FailJobOnFailureCount") or 1
    max_running = job.get_integer("MaxNodes") if unit == "node" else job.get_integer("MaxCores") // cpus
    if max_running and not job.get_boolean("AutoCalculateMax"):
        options["max_running"] = max_running
    _apply_groups(builder, site, task.get_list("RequestedNodeGroup"), "")
    _apply_nodes(builder, site, task.get_list("RequiredNodes"))
    for name, _, amount in (item.partition(":") for item in job.get_list("SoftwareLicense")):
        site.apply_resource(builder, name, str(cpus) if amount == "*" else amount, _UNITS)
    return builder.get_scheduling_options()


def _add_dependencies(job: Element, steps: Mapping[str, _Step]) -> None:
    """Add the dependencies from DependsOn, where a name can match several tasks, and from task groups."""
    by_name: dict[str, list[str]] = {}
    by_group: dict[str, list[str]] = {}
    for step, (task, _) in steps.items():
        by_name.setdefault(task.get("Name").lower(), []).append(step)
        by_group.setdefault(task.get("GroupId"), []).append(step)
    parents: dict[str, set[str]] = {}
    for parent in job.find_all("Dependencies", "Parent"):
        for child in parent.find_all("Child"):
            parents.setdefault(child.get("GroupId"), set()).add(parent.get("GroupId"))
    for task, options in steps.values():
        for name in dict.fromkeys(task.get_list("DependsOn")):
            if name.lower() not in by_name:
                raise make_unknown_name_error("task in DependsOn", name, filter(None, by_name))
            options["after"] += by_name[name.lower()]
        options["after"] += [
            upstream
            for group in sorted(parents.get(task.get("GroupId"), ()))
            for upstream in by_group.get(group, ())
        ]


def _list_ignored_attributes(
    job: Element, elements: list[Element], job_builder: JobBuilder, steps: list[_Step]
) -> dict[str, str]:
    """Return the label that lists unread attributes, except those that describe an exported job's run."""
    has_several_tasks = len(steps) > 1 or len(steps[0].options["array"] or ()) > 1
    if job.get_boolean("SingleNode") and has_several_tasks and len(job_builder.options.get("node", ())) != 1:
        raise InputError("SingleNode needs the node's name in farm; give one in RequestedNodes")
    unread = [
        f"{name}={element.attributes[key]}"
        for element in (job, *elements)
        for key, name in element.unread.items()
        if not _RUN_HISTORY_ATTRIBUTES.fullmatch(key)
        and element.attributes[key].lower() not in ("", "false", "0")
    ]
    return make_ignored_label(job_builder.ignored + unread)
