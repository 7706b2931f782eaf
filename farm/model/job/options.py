"""The single declaration of every submit option, used by the CLI, job files, templates and the Python API."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Literal, TypedDict

from farm.errors import InputError
from farm.model import limits
from farm.model.hosts import check_name
from farm.model.job import option_parsers
from farm.model.notifications import parse_events, parse_targets
from farm.model.selectors import parse_conditions
from farm.model.sweep.grids import parse_glob, parse_grid
from farm.model.sweep.indices import IndexSet
from farm.model.units import parse_duration, parse_size
from farm.model.values import (
    make_unknown_name_error,
    parse_boolean,
    parse_integer,
    parse_nonblank,
    parse_path,
    prefix_errors,
)

type Kind = Literal["flag", "value", "repeated"]
type Scope = Literal["job", "step"]


@dataclass(frozen=True, slots=True)
class Option:
    """A submit option. `flags` is empty if the command line does not offer it."""

    name: str
    flags: tuple[str, ...]
    help: str
    metavar: str
    topic: str
    kind: Kind
    scope: Scope
    alterable: bool
    parse: Callable[[Any], Any]


OPTIONS: dict[str, Option] = {}


def _declare_option(
    topic: str,
    usage: str,
    parse: Callable[[Any], Any],
    help: str,
    *,
    scope: Scope = "step",
    alterable: bool = False,
) -> None:
    """Add an option to OPTIONS.

    `usage` is `--flag`, `-s/--name VALUE`, `--name VALUE...` (repeatable), or `name VALUE` (no command-line
    flag).
    """
    flag_text, _, metavar = usage.partition(" ")
    name = flag_text.split("/")[-1].lstrip("-").replace("-", "_")
    flags = tuple(flag for flag in flag_text.split("/") if flag.startswith("-"))
    kind: Kind = "repeated" if metavar.endswith("...") else "value" if metavar else "flag"
    OPTIONS[name] = Option(name, flags, help, metavar.rstrip("."), topic, kind, scope, alterable, parse)


_declare_sweep = partial(_declare_option, "Sweep")
_declare_sweep(
    "--array RANGES",
    IndexSet.parse,
    "Job array: one task for each index, as in 1-100:2,200. %N adds --max-running N.",
)
_declare_sweep(
    "--grid NAME=VALUES...", parse_grid, "Sweep a parameter: a,b,c or 0.1..0.5:0.1 or 1e-4..1:x10 or @FILE."
)
_declare_sweep(
    "--glob NAME=PATTERN...",
    parse_glob,
    "One task for each path that matches, as in f='in/*.fq'; 'in/{sample}.fq' also captures a parameter.",
)
_declare_sweep(
    "--each TABLE...",
    option_parsers.parse_tables,
    "One task for each row of CSV, TSV, .xlsx, an Illumina sheet, JSON Lines or lines; - is stdin.",
)
_declare_sweep(
    "--columns NAMES",
    option_parsers.parse_columns,
    "Column names for a table that has no header, as in id,r1,r2.",
)
_declare_sweep(
    "--encoding NAME",
    option_parsers.parse_encoding,
    "Text encoding of a table, as in windows-1252. Default: UTF-8.",
)
_declare_sweep("--sheet NAME", parse_nonblank, "The worksheet to read from a workbook that has several.")
_declare_sweep(
    "--where NAME=VALUE...", parse_conditions, "Submit only the points with these values, as in sample=a,b."
)
_declare_sweep(
    "--sample N",
    partial(parse_integer, minimum=1, maximum=limits.SAMPLED_POINTS),
    "Random search: draw N points. --grid then accepts uniform(A,B) and loguniform(A,B).",
)
_declare_sweep(
    "--seed N", partial(parse_integer, maximum=limits.LARGEST_INDEX), "Random seed of --sample. Default: 0."
)
_declare_sweep(
    "--group-by KEY...",
    option_parsers.parse_match_keys,
    "One task for each distinct value of these parameters, which may come from the target of --after-each.",
)

_declare_command = partial(_declare_option, "Command")
_declare_command(
    "--name NAME", option_parsers.parse_name, "Job name. Default: the program's name.", scope="job"
)
_declare_command("--shell LINE", parse_nonblank, "Run this line with bash and pipefail.")
_declare_command("script PATH", parse_path, "A script, which is copied at submission.")
_declare_command("script_text TEXT", option_parsers.parse_script_text, "The content of the script.")
_declare_command(
    "--interpreter COMMAND",
    option_parsers.parse_interpreter,
    "Run the script with this interpreter instead of its #! line.",
)
_declare_command("--cwd DIR", parse_path, "Working directory of the tasks. Default: the current directory.")
_declare_command("--env NAME=VALUE...", option_parsers.parse_environment, "Set an environment variable.")
_declare_command("--clean-env", parse_boolean, "Do not export the current environment to the tasks.")
_declare_command(
    "--stdin FILE", parse_path, "Read standard input from this file or pipe; - is the stdin of this command."
)
_declare_command("-o/--stdout FILE", parse_path, "Write standard output to this file, as in out/{index}.txt.")
_declare_command("-e/--stderr FILE", parse_path, "Write standard error to this file.")
_declare_command(
    "--input-file PATH...",
    option_parsers.parse_paths,
    "Declare a file that a task needs, and --skip-done compares.",
)
_declare_command(
    "--output-file PATH...",
    option_parsers.parse_paths,
    "Declare a file that a task writes; the task fails if it is missing.",
)
_declare_command("--merge-stderr", parse_boolean, "Merge standard error into standard output.")
_declare_command("--append", parse_boolean, "Append to the -o and -e files instead of truncating them.")
_declare_command(
    "tmpdir", parse_boolean, "Give each attempt a private TMPDIR, which is removed when it ends."
)

_declare_resource = partial(_declare_option, "Resources, per task", alterable=True)
_declare_resource("-c/--cpus N", option_parsers.parse_positive, "Number of CPU cores. Default: 1.")
_declare_resource(
    "--mem SIZE", option_parsers.parse_memory, "Memory to reserve and enforce as a limit, as in 4G."
)
_declare_resource("--gpus N", option_parsers.parse_gpus, "Number of GPUs, or a fraction of one, as in 0.5.")
_declare_resource(
    "--resource NAME=N...",
    option_parsers.parse_resources,
    "Request a consumable resource, such as a licence.",
)
_declare_resource(
    "-t/--time DURATION",
    option_parsers.parse_time_limit,
    "Time limit (walltime) of each task, as in 90s, 2h or 1:30:00.",
)
_declare_resource(
    "--warn-signal SIGNAL@TIME",
    option_parsers.parse_warn_signal,
    "Send a signal this long before the time limit, as in USR1@90s.",
)
_declare_resource(
    "--grace DURATION", parse_duration, "Grace period between SIGTERM and SIGKILL. Default: 10s."
)
_declare_resource("max_cpus N", option_parsers.parse_positive, "Allocate up to N CPUs if they are free.")
_declare_resource("mem_per_cpu SIZE", parse_size, "Memory for each CPU that max_cpus or exclusive allocates.")
_declare_resource("reserved_mem SIZE", parse_size, "Reserve this much memory without enforcing it.")
_declare_resource(
    "cpu_time DURATION", parse_duration, "Limit the CPU time of all of a task's processes together."
)
_declare_resource(
    "warn_only NAME",
    parse_nonblank,
    "Send the warning signal only to processes of this name, or to `command`.",
    alterable=False,
)
_declare_resource(
    "stop_signal SIGNAL",
    option_parsers.parse_signal,
    "Stop a task with this signal instead of SIGTERM.",
    alterable=False,
)

_declare_placement = partial(_declare_option, "Placement", alterable=True)
_declare_placement("--node NODES...", option_parsers.parse_nodes, "Run only on these nodes; * means any.")
_declare_placement(
    "--group GROUP...",
    option_parsers.parse_groups,
    "Run only on nodes in this group (partition). Repeat it to require several; 'a|b' accepts either.",
)
_declare_placement("--exclude NODES...", option_parsers.parse_nodes, "Never run on these nodes.")
_declare_placement(
    "--template NAME",
    partial(check_name, "template"),
    "Apply the defaults and limits of this job template.",
    alterable=False,
)
_declare_placement("--exclusive", parse_boolean, "Allocate a whole node to each task.")
_declare_placement("--spread", parse_boolean, "Prefer the least loaded node.")
_declare_placement(
    "--per-node N|TAG=N...",
    option_parsers.parse_per_node,
    "Run at most N tasks per node, counting this step or all steps with TAG.",
)
_declare_placement(
    "notes NAME=TEXT...", option_parsers.parse_labels, "A front end's metadata about the scheduling options."
)

_declare_order = partial(_declare_option, "Order")
_parse_priority = partial(parse_integer, minimum=-limits.PRIORITY, maximum=limits.PRIORITY)
_declare_order(
    "--priority N", _parse_priority, "Priority from -1000 to 1000; higher runs first.", alterable=True
)
_declare_order(
    "--max-running N",
    option_parsers.parse_positive,
    "Run at most N tasks at once (array throttle); the rest stay pending.",
    alterable=True,
)
_declare_order(
    "--preemptible",
    parse_boolean,
    "Run on idle resources, beyond your quota, and be requeued when another task needs them.",
    alterable=True,
)
_declare_order("--hold", parse_boolean, "Submit in the held state; tasks stay pending until farm release.")
_declare_order(
    "--begin TIME",
    option_parsers.parse_begin,
    "Earliest start time: 22:00, +2h or 2030-01-31T22:00.",
    alterable=True,
)
_declare_order(
    "--after SEL...",
    option_parsers.parse_dependencies,
    "Dependency: start after these jobs succeed (afterok).",
)
_declare_order(
    "--after-any SEL...",
    option_parsers.parse_dependencies,
    "Dependency: start after these jobs end in any state (afterany).",
)
_declare_order(
    "--after-fail SEL...",
    option_parsers.parse_dependencies,
    "Dependency: start if these jobs fail (afternotok).",
)
_declare_order(
    "--after-start SEL...",
    option_parsers.parse_dependencies,
    "Dependency: start once every task of these jobs has started or was cancelled (after).",
)
_declare_order(
    "after_first_start SEL...",
    option_parsers.parse_dependencies,
    "Dependency: start once these jobs have started a task, and skip if they end without starting one.",
)
_declare_order(
    "--after-each SEL...",
    option_parsers.parse_dependencies,
    "Dependency: start each task after the corresponding tasks of these jobs succeed (aftercorr).",
)
_declare_order(
    "after_each_any SEL...",
    option_parsers.parse_dependencies,
    "Dependency: start each task after the corresponding tasks end in any state.",
)
_declare_order(
    "--match KEY...", option_parsers.parse_match_keys, "The parameters on which --after-each pairs tasks."
)

_declare_failure = partial(_declare_option, "Failure")
_declare_failure("--retries N", parse_integer, "Retry a failed task up to N times.", alterable=True)
_declare_failure(
    "--max-mem SIZE",
    option_parsers.parse_memory,
    "Retry a task that exceeds --mem with twice as much, up to this.",
    alterable=True,
)
_declare_failure(
    "--max-time DURATION",
    option_parsers.parse_time_limit,
    "Retry a task that exceeds --time with twice as much, up to this.",
    alterable=True,
)
_declare_failure("--no-rerun", parse_boolean, "Do not requeue a task when its node fails.")
_declare_failure(
    "--max-failures N",
    option_parsers.parse_positive,
    "Start no more tasks after N have failed.",
    alterable=True,
)
_parse_canary = partial(parse_integer, minimum=1, maximum=limits.CANARY_TASKS)
_declare_failure(
    "--canary N",
    _parse_canary,
    "Run an evenly spaced sample of N tasks first, and hold the rest if one fails.",
)
_declare_failure("requeue_codes CODE...", option_parsers.parse_exit_codes, "Exit codes that requeue a task.")
_declare_failure(
    "hold_codes CODE...", option_parsers.parse_exit_codes, "Exit codes that requeue a task and hold it."
)

_declare_hook = partial(_declare_option, "Once per node", scope="job")
_declare_hook(
    "--node-prepare LINE",
    parse_nonblank,
    "Prolog: run this line on each node before the job's first task there.",
)
_declare_hook(
    "--node-release LINE",
    parse_nonblank,
    "Epilog: run this line on each node after the job's last task there.",
)
_declare_hook(
    "--hook-time DURATION",
    option_parsers.parse_time_limit,
    "Time limit of --node-prepare and of --node-release. Default: 10m.",
)

_declare_submission = partial(_declare_option, "Submission", scope="job")
_declare_submission(
    "--key KEY",
    option_parsers.parse_name,
    "Idempotency key: resubmitting the same job with this key returns the first job.",
)
_declare_submission(
    "--skip-done", parse_boolean, "Reuse tasks that succeeded in your earlier jobs of this name."
)
_declare_submission(
    "--notify URL...", parse_targets, "Send one summary of the job to this mail address or apprise URL."
)
_declare_submission("--notify-on EVENTS", parse_events, "When to notify: end, fail, start. Default: end.")
_declare_submission("labels NAME=TEXT...", option_parsers.parse_labels, "Metadata to store with the job.")

SCHEDULING_OPTIONS = frozenset(
    [name for name, option in OPTIONS.items() if option.alterable and name != "begin"]
    + ["template", "no_rerun", "requeue_codes", "hold_codes", "warn_only", "stop_signal"]
    + ["max_cpus", "mem_per_cpu", "reserved_mem", "cpu_time"]
)
"""The options from which SchedulingOptions is resolved. Their parsed values are serializable."""

RESUBMIT_OPTIONS = SCHEDULING_OPTIONS | {
    *("name", "key", "skip_done", "notify", "notify_on"),
    *("hold", "begin", "canary", "after", "after_any", "after_fail"),
}
"""The options that `farm resubmit` can change. The others define what a task runs."""

_OPTIONS_WITH_UNITS = frozenset(["mem", "max_mem", "time", "max_time", "grace", "hook_time"])


def parse_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Parse `values` by option name. None and empty collections mean unset, except for `array` and `each`."""
    parsed = {}
    for name, value in _expand_throttle(values).items():
        option = OPTIONS.get(name)
        if option is None:
            raise make_unknown_name_error("option", name, OPTIONS)
        if _is_set(name, value):
            with prefix_errors(option.flags[-1] if option.flags else name):
                parsed[name] = option.parse(value)
    return parsed


def _expand_throttle(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `values` with an `array` such as `1-10%2` split into `array` and `max_running`."""
    if not isinstance(array := values.get("array"), str) or "%" not in array:
        return values
    if any(values.get(key) is not None for key in ("max_running", "max-running")):
        raise InputError("both --max-running and the % in --array limit the running tasks; keep one")
    ranges, _, limit = array.partition("%")
    with prefix_errors("the limit after % in --array"):
        return {**values, "array": ranges, "max_running": option_parsers.parse_positive(limit)}


def _is_set(name: str, value: object) -> bool:
    is_empty = isinstance(value, list | tuple | dict) and not value
    return value is not None and (not is_empty or name in ("array", "each"))


def parse_keys(table: Mapping[str, Any], extra_keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """Parse the options in a TOML `table`. Errors name the key, and sizes and durations require a unit.

    `extra_keys` are the keys that the caller parses itself. They are included in spelling suggestions.
    """
    parsed: dict[str, Any] = {}
    for key, value in _expand_throttle(table).items():
        name = key.replace("-", "_")
        if name not in OPTIONS:
            raise make_unknown_name_error("key", key, (*OPTIONS, *extra_keys))
        if name in parsed:
            raise InputError(f"{key} is given twice, with '-' and with '_'; keep one")
        value = str(value) if name in _OPTIONS_WITH_UNITS else value
        if _is_set(name, value):
            with prefix_errors(key):
                parsed[name] = OPTIONS[name].parse(value)
    return parsed


Path = str | os.PathLike[str]
Duration = str | float | timedelta
Names = str | Sequence[str]


class SubmitOptions(TypedDict, total=False):
    """The submit options as keyword arguments. A dependency is a selector, a job or a list of them."""

    array: str | int | Iterable[int] | None
    grid: Names | Mapping[str, Any] | None
    glob: Names | Mapping[str, Path] | None
    each: Path | Iterable[Path] | Iterable[Mapping[str, Any]] | None
    columns: Names | None
    encoding: str | None
    sheet: str | None
    where: Names | Mapping[str, Any] | None
    sample: int | str | None
    seed: int | str | None
    group_by: Names | None
    name: str | None
    shell: str | None
    script: Path | None
    script_text: str | bytes | None
    interpreter: Names | None
    cwd: Path | None
    env: Names | Mapping[str, Any] | None
    clean_env: bool | None
    stdin: Path | None
    stdout: Path | None
    stderr: Path | None
    input_file: Path | Sequence[Path] | None
    output_file: Path | Sequence[Path] | None
    merge_stderr: bool | None
    append: bool | None
    tmpdir: bool | None
    cpus: int | str | None
    mem: int | str | None
    gpus: float | str | None
    resource: Names | Mapping[str, int] | None
    time: Duration | None
    warn_signal: str | tuple[int | str, Duration] | None
    grace: Duration | None
    max_cpus: int | None
    mem_per_cpu: int | str | None
    reserved_mem: int | str | None
    cpu_time: Duration | None
    warn_only: str | None
    stop_signal: int | str | None
    node: Names | None
    group: Names | None
    exclude: Names | None
    template: str | None
    exclusive: bool | None
    spread: bool | None
    per_node: int | Names | Mapping[str, int] | None
    notes: Mapping[str, str] | None
    priority: int | str | None
    max_running: int | str | None
    preemptible: bool | None
    hold: bool | None
    begin: Duration | datetime | None
    after: object
    after_any: object
    after_fail: object
    after_start: object
    after_first_start: object
    after_each: object
    after_each_any: object
    match: Names | None
    retries: int | str | None
    max_mem: int | str | None
    max_time: Duration | None
    no_rerun: bool | None
    max_failures: int | str | None
    canary: int | str | None
    requeue_codes: Sequence[int] | None
    hold_codes: Sequence[int] | None
    node_prepare: str | None
    node_release: str | None
    hook_time: Duration | None
    key: str | None
    skip_done: bool | None
    notify: Names | None
    notify_on: Names | None
    labels: Mapping[str, str] | None
