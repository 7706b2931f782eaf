"""Translate sbatch's resource and placement options."""

import re
from collections import Counter
from collections.abc import Callable

from farm.dialects.builder import JobBuilder
from farm.dialects.site import Site, UnitParsers, make_multi_node_error
from farm.dialects.slurm import notation
from farm.dialects.syntax import ParsedOptions, VerbatimError
from farm.errors import InputError
from farm.model import limits
from farm.model.hosts import expand_hosts
from farm.model.job.option_parsers import parse_signal
from farm.model.job.options import parse_options
from farm.model.job.scheduling import resolve_scheduling
from farm.model.values import parse_integer, quote_value

_UNITS = UnitParsers(notation.parse_size, notation.parse_time)
_MEMORY = {"--mem": "NODE", "--mem-per-cpu": "CPU", "--mem-per-gpu": "GPU"}


def parse_option[Value](parsed: ParsedOptions, option: str, parse: Callable[[str], Value]) -> Value | None:
    """Parse the value of `option`, if present. An invalid value raises sbatch's own error."""
    text = parsed.get(option)
    try:
        return None if text is None else parse(text)
    except InputError as error:
        raise VerbatimError(f"sbatch: error: Invalid {option} specification: {error}", 255) from None


def parse_count(parsed: ParsedOptions, option: str) -> int | None:
    """Parse a positive number of CPUs or tasks, if `option` is present."""
    text = parsed.get(option)
    if text is not None and not re.fullmatch("0*[1-9][0-9]{0,8}", text):
        raise InputError(f'Invalid numeric value "{quote_value(text)[1:-1]}" for {option}.')
    return None if text is None else int(text)


def parse_gpu_count(text: str | None) -> int:
    """Return the total of a list of `[TYPE:]COUNT` items."""
    return sum(parse_integer(item.rpartition(":")[2]) for item in (text or "").split(",") if item)


def parse_task_count(parsed: ParsedOptions) -> int | None:
    """Return the task count that the options state or that `--gpus` with `--gpus-per-task` implies."""
    if task_count := parse_count(parsed, "--ntasks") or parse_count(parsed, "--ntasks-per-node"):
        return task_count
    total, per_task = (parse_gpu_count(parsed.get(option)) for option in ("--gpus", "--gpus-per-task"))
    if not (total and per_task):
        return None
    if total % per_task:
        raise InputError(f"--gpus {total} is not a multiple of --gpus-per-task {per_task}")
    return total // per_task


def require_one_node(parsed: ParsedOptions) -> None:
    """Reject a `--nodes` value whose minimum is not 1."""
    if (text := parsed.get("--nodes")) is not None:
        if not re.fullmatch("0*[1-9][0-9]*(-[0-9]+)?", text):
            raise InputError(f"--nodes {quote_value(text)} is not a count; write --nodes 1")
        if text.partition("-")[0].lstrip("0") != "1":
            raise make_multi_node_error(f"--nodes {text}")


def apply_options(parsed: ParsedOptions, builder: JobBuilder, site: Site) -> None:
    """Apply the options to `builder`, and set the SLURM_* variables that describe the allocation."""
    with builder.defer_errors():
        require_one_node(parsed)
    partitions = [name for name in (parsed.get("--partition") or "").split(",") if name]
    site.apply_queues(builder, partitions, "invalid partition specified: ")
    gpus = _apply_devices(parsed, builder, site)
    with builder.defer_errors():
        _apply_cpus(parsed, builder, site, gpus)
    with builder.defer_errors():
        _apply_memory(parsed, builder, gpus)
    _apply_placement(parsed, builder, site)
    with builder.defer_errors():
        if seconds := parse_option(parsed, "--time", notation.parse_time):
            builder.options["time"] = seconds
    if "--nice" in parsed:
        nice = parse_option(parsed, "--nice", lambda text: parse_integer(text or 100, -limits.COUNT)) or 0
        builder.set_priority(-nice)
    if warning := parse_option(parsed, "--signal", _parse_signal):
        _apply_warning_signal(builder, site, *warning)


def _apply_devices(parsed: ParsedOptions, builder: JobBuilder, site: Site) -> int:
    tasks = parse_task_count(parsed) or 1
    # Amounts within one option are summed. Different options are alternatives, and the largest wins.
    amounts: Counter[str] = Counter()
    requested = [("--gres", item.removeprefix("gres:")) for item in (parsed.get("--gres") or "").split(",")]
    requested += [
        ("--licenses", item.replace("@", "_")) for item in (parsed.get("--licenses") or "").split(",")
    ]
    for option in ("--gpus", "--gpus-per-node", "--gpus-per-task"):
        requested += [(option, f"gpu:{item}") for item in (parsed.get(option) or "").split(",") if item]
    for option, item in requested:
        name, *fields = item.split(":")
        amount = (
            fields.pop()
            if fields and fields[-1][:1].isdigit() and not re.search("[a-z].", fields[-1])
            else "1"
        )
        if name == "gpu":
            amounts[option] += parse_integer(amount) * (tasks if option == "--gpus-per-task" else 1)
        elif name not in ("", "none"):
            with builder.defer_errors():
                site.apply_resource(builder, name, amount, _UNITS)
        for model in fields:
            site.apply_feature(builder, [model])
    if gpus := max(amounts.values(), default=0):
        builder.options["gpus"] = gpus
    if gpus or "--exclusive" in parsed:
        builder.prologue.append(
            '[ -z "$CUDA_VISIBLE_DEVICES" ] || export SLURM_JOB_GPUS="$CUDA_VISIBLE_DEVICES" '
            'SLURM_GPUS_ON_NODE="$(IFS=,; set -- $CUDA_VISIBLE_DEVICES; echo $#)"'
        )
    for option in ("--gpus", "--gpus-per-node", "--gpus-per-task", "--ntasks-per-gpu"):
        if text := parsed.get(option):
            builder.env["SLURM" + option[1:].upper().replace("-", "_")] = text
    return gpus


def _apply_cpus(parsed: ParsedOptions, builder: JobBuilder, site: Site, gpus: int) -> None:
    per_node, per_task = parse_count(parsed, "--ntasks-per-node"), parse_count(parsed, "--cpus-per-task")
    tasks = parse_task_count(parsed) or (parse_count(parsed, "--ntasks-per-gpu") or 0) * gpus
    if per_node and tasks > per_node:
        raise make_multi_node_error(f"--ntasks {tasks} with --ntasks-per-node {per_node}")
    cpus = max(
        (tasks or 1) * (per_task or 1),
        (parse_count(parsed, "--cpus-per-gpu") or 0) * gpus,
        parse_count(parsed, "--mincpus") or 0,
    )
    if tasks > 1 and not per_node and parsed.get("--nodes") != "1":
        site.require_one_node(cpus, f"--ntasks {tasks}")
    builder.options["cpus"] = cpus
    counts = {"NTASKS": tasks, "NPROCS": tasks, "CPUS_PER_TASK": per_task, "NTASKS_PER_NODE": per_node}
    builder.env |= {
        f"SLURM_{name}": str(count)
        for name, count in (counts | {"TASKS_PER_NODE": tasks or 1}).items()
        if count
    }
    if tasks > 1 or per_task:
        # `farm submit`, `farm retry` or an update can change the CPU count, so recompute on the node.
        task_count_expression = f"(FARM_CPUS < {tasks} ? FARM_CPUS : {tasks})" if tasks else "1"
        values = dict.fromkeys([*counts, "TASKS_PER_NODE"], task_count_expression) | {
            "CPUS_PER_TASK": f"FARM_CPUS / {task_count_expression}"
        }
        assignments = (
            f"SLURM_{name}=$(({value}))" for name, value in values.items() if f"SLURM_{name}" in builder.env
        )
        # The additional CPUs of an exclusive job do not change the size of its tasks.
        comparison = ">=" if "--exclusive" in parsed else "=="
        builder.prologue.append(f"((FARM_CPUS {comparison} {cpus})) || export {' '.join(assignments)}")


def _apply_memory(parsed: ParsedOptions, builder: JobBuilder, gpus: int) -> None:
    requested = {
        option: parse_option(parsed, option, notation.parse_size) or 0
        for option in _MEMORY
        if option in parsed
    }
    if len(requested) > 1:
        raise VerbatimError("sbatch: fatal: --mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.")
    total = "0"
    for option, size in requested.items():
        unit = _MEMORY[option]
        builder.require_memory(size * gpus if unit == "GPU" else size, per_cpu=unit == "CPU")
        builder.env[f"SLURM_MEM_PER_{unit}"] = str(size >> 20)
        total = f"{size} * " + {"NODE": "1", "CPU": "FARM_CPUS", "GPU": "SLURM_GPUS_ON_NODE"}[unit]
    # A template, `farm submit`, `farm retry` or an update can change the memory, so check on the node.
    builder.prologue.append(
        f"((${{FARM_MEM:-{total}}} == {total})) || "
        "{ unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU; export SLURM_MEM_PER_NODE=$((FARM_MEM >> 20)); }"
    )


def _apply_placement(parsed: ParsedOptions, builder: JobBuilder, site: Site) -> None:
    if text := parsed.get("--nodelist"):
        if len(hosts := expand_hosts(text)) > 1 and parsed.get("--nodes") != "1":
            builder.add_errors([make_multi_node_error(f"--nodelist {text} without --nodes 1")])
        with builder.defer_errors():
            site.apply_hosts(builder, hosts)
    if text := parsed.get("--exclude"):
        builder.append_option("exclude", text)
    for clause in filter(None, re.split("[&,]", parsed.get("--constraint") or "")):
        if "|" in clause and clause[0] not in "([" and clause != parsed.get("--constraint"):
            raise InputError("--constraint mixes & and |; put each choice in brackets, as in (a|b)&c")
        site.apply_feature(builder, clause.strip("()[]").split("|"))
    builder.options["exclusive"] = "--exclusive" in parsed
    for name in ("qos", "reservation", "tmp"):
        if (text := parsed.get(f"--{name}")) and text != "normal":
            with builder.defer_errors():
                site.apply_resource(builder, name, text, _UNITS)


def _parse_signal(text: str) -> tuple[bool, int, int]:
    """Parse `[B:]SIGNAL[@SECONDS]` to (signal only the script, signal number, lead time)."""
    flags, _, signal_text = text.rpartition(":")
    name, _, lead_seconds = signal_text.partition("@")
    return "B" in flags.upper(), parse_signal(name), parse_integer(lead_seconds or 60, 0, 65_535)


def _apply_warning_signal(
    builder: JobBuilder, site: Site, to_script: bool, signal_number: int, lead_seconds: int
) -> None:
    has_time_limit = builder.options.get("time") or builder.overrides.get("time")
    template = parse_options({"template": builder.options.get("template")})
    if has_time_limit or resolve_scheduling(template, site.config).time:
        builder.options["warn_signal"] = (signal_number, lead_seconds)
        builder.options["warn_only"] = "command" if to_script else notation.STEP_PROCESS
    else:
        builder.ignored.append("--signal (there is no time limit)")
