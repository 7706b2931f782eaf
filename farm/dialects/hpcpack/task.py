"""Translate the command line, files and variables of a Task element."""

import os
import re
import shlex
from collections.abc import Callable, Container
from typing import Any

from farm.dialects.hpcpack.document import Element
from farm.dialects.patterns import JOB, PathVariable, to_placeholder_text
from farm.dialects.prologue import PROLOGUE_VARIABLE
from farm.errors import InputError
from farm.model.command.placeholders import escape_placeholders
from farm.model.command.shell_syntax import PLACEHOLDER_MARKER, scan_line
from farm.model.values import make_unknown_name_error, parse_integer, quote_value

TASK_TYPES = ("basic", "parametricsweep", "nodeprep", "noderelease", "service")
_STREAM_ATTRIBUTES = {"stdin": "StdInFilePath", "stdout": "StdOutFilePath", "stderr": "StdErrFilePath"}
_WINDOWS_PATH = re.compile(r'"?(\\\\|[A-Za-z]:[\\/])')
_ASTERISKS_OR_VARIABLE = re.compile(r"(\*+|%\w+%)")
_ASTERISKS = re.compile(r"(\\\*|\*+)")
_VARIABLE = re.compile(r"%(\w+)%")
_REFERENCE_BY_QUOTING = {"single": "'\"${%s}\"'", "ansi": "'\"${%s}\"$'"}
_RUN_PROLOGUE = f'eval "${PROLOGUE_VARIABLE}"; '
NODE_PROLOGUE = (
    f"unset {PROLOGUE_VARIABLE}; set +o pipefail; export CCP_JOBID=$FARM_JOB CCP_NUMCPUS=$FARM_CPUS "
    "CCP_RETRY_COUNT=$((FARM_ATTEMPT - 1)) "
    'CCP_NODES="1 $FARM_NODE $FARM_CPUS" CCP_NODES_CORES="1 $FARM_NODE $FARM_CPUS" CCP_WORKDIR="$PWD" '
    'COMPUTERNAME="$FARM_NODE" CCP_TASKSYSTEMID=$CCP_TASKID CCP_TASKCONTEXT=$FARM_JOB.$CCP_TASKID '
    "CCP_TASKINSTANCEID=$((CCP_INCREMENT ? (FARM_INDEX - CCP_START) / CCP_INCREMENT + 1 : 0))"
)


def get_task_type(task: Element) -> str:
    """Return the type of `task`, which is one of TASK_TYPES."""
    text, parametric = task.get("Type").lower(), task.get_boolean("IsParametric")
    task_type = TASK_TYPES[int(text)] if text in tuple("01234") else text or TASK_TYPES[parametric]
    if task_type not in TASK_TYPES:
        raise make_unknown_name_error("task type", text, TASK_TYPES)
    if parametric and task_type != "parametricsweep":
        raise InputError("IsParametric contradicts Type; remove one")
    if task_type == "service":
        raise InputError("farm has no Service tasks; use a ParametricSweep with a task for each instance")
    return task_type


def get_variables(element: Element) -> dict[str, str]:
    """Return the environment variables that a Job or Task element sets."""
    elements = element.find_all("EnvironmentVariables", "Variable")
    return {item.get_child_text("Name").strip(): item.get_child_text("Value") for item in elements}


def _is_variable(name: str, env: Container[str]) -> bool:
    """Return True if `name` will be set, so that text such as `date +%Y%m%d` is left unchanged."""
    return name.startswith("CCP_") or name == "COMPUTERNAME" or name in env or name in os.environ


def _reject_windows_path(attribute: str, text: str) -> str:
    if _WINDOWS_PATH.match(text):
        raise InputError(
            f"{attribute} {quote_value(text)} is a Windows path; write the path that the Linux nodes see"
        )
    return text


def _parse_command_line(
    task: Element, env: Container[str], *, expand_asterisks: bool
) -> list[str | PathVariable]:
    """Parse CommandLine. With `expand_asterisks`, a run of `*` becomes the zero-padded index."""
    if not (line := _reject_windows_path("CommandLine", task.get("CommandLine"))):
        raise InputError("the CommandLine attribute is missing")
    line = _convert_variables(line, env)
    parts: list[str | PathVariable] = []
    for index, part in enumerate(_ASTERISKS.split(line) if expand_asterisks else [line]):
        parts.append(part if index % 2 == 0 else "*" if part[0] == "\\" else PathVariable("index", len(part)))
    return parts


def _convert_variables(line: str, env: Container[str]) -> str:
    """Convert each `%NAME%` to `${NAME}`, closing and reopening any single quotes around it."""

    def replace_variables(replacement: Callable[[re.Match[str]], str]) -> str:
        return _VARIABLE.sub(
            lambda match: replacement(match) if _is_variable(match[1], env) else match[0], line
        )

    quoting = scan_line(replace_variables(lambda match: PLACEHOLDER_MARKER.ljust(len(match[0]), "_"))).quoting
    return replace_variables(
        lambda match: _REFERENCE_BY_QUOTING.get(quoting.get(match.start(), "bare"), "${%s}") % match[1]
    )


def _convert_path(text: str, env: dict[str, str], *, is_sweep: bool) -> str:
    parts: list[str | PathVariable] = []
    for index, part in enumerate(_ASTERISKS_OR_VARIABLE.split(text.replace("\\", "/"))):
        name = part[1:-1] if index % 2 and part[0] == "%" else None
        if name == "CCP_JOBID":
            parts.append(JOB)
        elif name and _is_variable(name, env):
            if name not in env and name not in os.environ:
                raise InputError(f"{part} is known only on the node; redirect in the CommandLine instead")
            parts.append(env.get(name, os.environ.get(name, "")))
        else:
            parts.append(PathVariable("index", len(part)) if is_sweep and part[:1] == "*" else part)
    return to_placeholder_text(parts)


def _build_exit_trap(text: str) -> str:
    """Return an EXIT trap that maps the exit codes listed in `text` to 0, and all others to nonzero."""
    tests = []
    for low, _, high in (item.strip().partition("..") for item in text.split(",")):
        bounds = [{"min": 0, "max": 255}.get(item.lower(), item) for item in (low, high or low)]
        first, last = (parse_integer(item, -(2**31)) for item in bounds)
        tests.append(f"c >= {first} && c <= {last}")
    return f"; trap 'c=$?; exit $(({' || '.join(tests)} ? 0 : c ? c : 1))' EXIT"


def build_launch_options(task: Element, env: dict[str, str], valid_codes: str) -> dict[str, Any]:
    """Return the command, file and environment options of a Basic or ParametricSweep task."""
    is_sweep = get_task_type(task) == "parametricsweep"
    first, last, step = (
        task.get_integer("StartValue", 1),
        task.get_integer("EndValue", 100),
        task.get_integer("IncrementValue", 1),
    )
    if is_sweep and (first > last or step < 1):
        raise InputError("StartValue must not exceed EndValue, and IncrementValue must be at least 1")
    env = env | get_variables(task) | {"CCP_START": str(first), "CCP_INCREMENT": str(step * is_sweep)}
    codes = task.get("TaskValidExitCodes") or valid_codes
    options: dict[str, Any] = {"array": range(first, last + 1, step) if is_sweep else None}
    line = _parse_command_line(task, env, expand_asterisks=is_sweep)
    options["shell"] = _RUN_PROLOGUE + (to_placeholder_text(line) if is_sweep else str(line[0]))
    for option, attribute in (_STREAM_ATTRIBUTES | {"cwd": "WorkDirectory"}).items():
        if text := _reject_windows_path(attribute, task.get(attribute)):
            options[option] = _convert_path(text, env, is_sweep=is_sweep)
    env[PROLOGUE_VARIABLE] = NODE_PROLOGUE + (_build_exit_trap(codes) if codes not in ("", "0") else "")
    options["env"] = {name: escape_placeholders(value) if is_sweep else value for name, value in env.items()}
    for name in ("stdout", "stderr"):
        if name in options and (is_sweep or "{" not in options[name]):
            options["env"][f"CCP_{name.upper()}"] = options[name]
    return options


def build_hook_command(task: Element, env: dict[str, str]) -> str:
    """Return the shell command of a NodePrep or NodeRelease task, where `*` is the attempt number.

    It references variables instead of embedding their values, because it is visible in the process list.
    """
    attempt_format = "$(printf %%0%dd $FARM_ATTEMPT)"

    def convert_path(attribute: str) -> str:
        parts = _ASTERISKS_OR_VARIABLE.split(
            _reject_windows_path(attribute, task.get(attribute)).replace("\\", "/")
        )
        for index, part in enumerate(parts):
            if index % 2 and part[0] == "*":
                parts[index] = attempt_format % len(part)
            elif index % 2 and _is_variable(part[1:-1], env):
                parts[index] = f'"${{{part[1:-1]}}}"'
            else:
                parts[index] = part and shlex.quote(part)
        return "".join(parts)

    lines = []
    if directory := convert_path("WorkDirectory"):
        lines.append(f"cd -- {directory} && export CCP_WORKDIR=$PWD || exit")
    for attribute, redirection in zip(_STREAM_ATTRIBUTES.values(), ("<", ">>", "2>>"), strict=True):
        if file := convert_path(attribute):
            make_directory = f'mkdir -p -- "$(dirname -- {file})" && ' * (redirection != "<")
            lines.append(f"{make_directory}exec {redirection}{file} || exit")
    if (codes := task.get("TaskValidExitCodes")) not in ("", "0"):
        lines.append(":" + _build_exit_trap(codes))
    line = (
        item if isinstance(item, str) else attempt_format % item.width
        for item in _parse_command_line(task, env, expand_asterisks=True)
    )
    return _RUN_PROLOGUE + "\n".join([*lines, "".join(line)])
