"""Slurm's sbatch."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from farm import Client
from farm.dialects import submission
from farm.dialects.builder import JobBuilder, split_variables
from farm.dialects.mail import apply_sbatch_mail
from farm.dialects.script import Script
from farm.dialects.site import Site
from farm.dialects.slurm import notation, resources
from farm.dialects.slurm.files import parse_file_pattern
from farm.dialects.syntax import ParsedOptions, Syntax
from farm.errors import InputError
from farm.model.job.context import RESOURCE_LIMITS, get_current_directory, get_inherited_environment
from farm.model.job.spec import JobSpec
from farm.model.sweep.indices import IndexSet
from farm.model.values import make_unknown_name_error, parse_integer, quote_value
lazy from farm.dialects import rows

SYNTAX = Syntax(
    "getopt",
    "--job-name/-J= --output/-o= --error/-e= --input/-i= --open-mode= --chdir/-D/--workdir= --export= "
    "--wrap= --array/-a= --dependency/-d= --hold/-H --begin/-b= --nice=? --time/-t= --signal= "
    "--requeue --no-requeue "
    "--nodes/-N= --ntasks/-n= --cpus-per-task/-c= --ntasks-per-node/--tasks-per-node= --mincpus= "
    "--mem= --mem-per-cpu= --mem-per-gpu= --gres= --gpus/-G= --gpus-per-node= --gpus-per-task= "
    "--cpus-per-gpu= --ntasks-per-gpu= --licenses/-L= --partition/-p= --constraint/-C= --nodelist/-w= "
    "--exclude/-x= --exclusive=? --qos/-q= --reservation= --tmp= --clusters/-M= --get-user-env=? "
    "--propagate=? --gpu-bind= "
    "--parsable --quiet/-Q --wait/-W --test-only/--dry-run --ignore-pbs "
    "--mail-type= --mail-user=",
    ignored="--account/-A= --comment= --wckey= --verbose/-v --kill-on-invalid-dep= "
    "--no-kill/-k --oversubscribe/-s --hint= --distribution/-m= --threads-per-core= --ntasks-per-core= "
    "--mem-bind= --gres-flags= --profile= --time-min= --switches= --wait-all-nodes= --prefer= "
    "--acctg-freq= --contiguous --cpu-freq= --gpu-freq= --delay-boot= --mcs-label= --network= --power= "
    "--spread-job --use-min-nodes",
    rejected={
        "--priority=": "use --nice",
        "--deadline=": "limit the job with --time",
        "--uid= --gid=": "tasks run as the user who started the node",
        "--container=": "start the container in the script",
        "--overcommit/-O": "ask for fewer tasks, and give the option to srun",
        "--sockets-per-node= --cores-per-socket= --ntasks-per-socket= --extra-node-info/-B= "
        "--gpus-per-socket= --core-spec/-S= --thread-spec=": (
            "count CPUs with --cpus-per-task, and choose hardware with --constraint"
        ),
        "--bb= --bbf= --reboot": "prepare the node in the script",
        "--batch= --cluster-constraint=": "choose nodes with --constraint",
        "--export-file= --nodefile/-F=": "use --export or --nodelist",
    },
)
CLUSTER = "farm"
_FROM_ENVIRONMENT = {"TIMELIMIT": "--time", "MEM_PER_NODE": "--mem", "ARRAY_INX": "--array"} | {
    option[2:].upper().replace("-", "_"): option
    for option in (
        *("--account", "--clusters", "--constraint", "--error", "--exclusive", "--export", "--gpus"),
        *("--gpus-per-node", "--gpus-per-task", "--gres", "--job-name", "--mem-per-cpu", "--no-requeue"),
        *("--open-mode", "--output", "--partition", "--qos", "--requeue", "--reservation", "--signal"),
        *("--cpus-per-gpu", "--mem-per-gpu", "--get-user-env", "--input", "--wait"),
    )
}
_DEPENDENCIES = {
    "after": "after_start",
    "afterok": "after",
    "afterany": "after_any",
    "afternotok": "after_fail",
    "aftercorr": "after_each",
}


def sbatch(args: list[str]) -> int:
    """Submit a job. With `--wait`, wait for it to finish."""
    parsed = SYNTAX.parse(args)
    site = Site(Client(), start=True)
    spec, parsed = translate_job(parsed, _read_script(parsed), site)
    if "--test-only" in parsed:
        submission.require_suitable_node(site, spec, "Requested node configuration is not available")
        submission.print_preview(site, spec)
        return 0
    output_format = (
        "{}" if "--parsable" in parsed else "" if "--quiet" in parsed else "Submitted batch job {}"
    )
    return submission.submit_and_wait(site, spec, output_format.format, wait="--wait" in parsed)


def _read_script(parsed: ParsedOptions) -> Script:
    if (line := parsed.get("--wrap")) is not None:
        if parsed.operands:
            raise InputError("Script arguments not permitted with --wrap option")
        return Script(os.fsencode(f"#!/bin/sh\n{line}\n"))
    path = parsed.operands[0] if parsed.operands else None
    try:
        script = Script.read(path)
    except OSError as error:
        raise InputError(f"Unable to open file {path}: {error.strerror}") from None
    if not script.content.strip():
        raise InputError("Batch script is empty!")
    if not script.get_interpreter():
        raise InputError("This does not look like a batch script.  The first line must be like #!/bin/sh")
    return script


def translate_job(
    parsed: ParsedOptions, script: Script, site: Site, overrides: Mapping[str, Any] | None = None
) -> tuple[JobSpec, ParsedOptions]:
    """Return the job specification, and the merged directives, SBATCH_* variables and arguments."""
    builder = JobBuilder("slurm", script, overrides or {}, parsed.operands[1:])
    directives = ParsedOptions() if "--wrap" in parsed else script.parse_directives(SYNTAX, "#SBATCH")
    if "--wrap" in directives:
        raise InputError("--wrap is for the command line; remove it from the script")
    if script.detect_dialects() == ["pbs"] and "--ignore-pbs" not in parsed:
        raise InputError("the script has only #PBS directives; submit it with qsub, or add --ignore-pbs")
    from_environment = ParsedOptions()
    from_environment.options = [
        (option, value)
        for name, option in _FROM_ENVIRONMENT.items()
        if (value := os.environ.get(f"SBATCH_{name}"))
    ]
    parsed = directives + from_environment + parsed
    with builder.report_errors():
        builder.add_errors(parsed.errors)
        if not set(parsed.get_list("--clusters")) <= {CLUSTER, "all"}:
            raise InputError(
                f"this cluster is called {CLUSTER}; leave --clusters out, and choose one with FARM_URL"
            )
        default_name = "wrap" if "--wrap" in parsed else os.path.basename(script.path or "sbatch")
        name = builder.set_name(parsed.get("--job-name") or default_name)
        builder.ignored += parsed.ignored
        builder.directory = parsed.get("--chdir") or "."
        builder.labels |= {key: text for key in ("account", "comment") if (text := parsed.get(f"--{key}"))}
        builder.options |= {
            "hold": "--hold" in parsed,
            "begin": resources.parse_option(parsed, "--begin", notation.parse_timestamp),
            "no_rerun": parsed.get_last_of("--requeue", "--no-requeue")[0] == "--no-requeue",
        }
        apply_sbatch_mail(builder, parsed.get_list("--mail-type"), parsed.get("--mail-user"))
        _apply_export(parsed, builder)
        with builder.defer_errors():
            _apply_array(parsed, builder)
        resources.apply_options(parsed, builder, site)
        if dependencies := parsed.get("--dependency"):
            _apply_dependencies(dependencies, builder, site, name)
        _apply_files(parsed, builder, name)
        _set_variables(parsed, builder, name)
        return _apply_propagate(parsed, builder.build_spec()), parsed


def _apply_propagate(parsed: ParsedOptions, spec: JobSpec) -> JobSpec:
    """Keep only the submitter's resource limits that `--propagate` names. The others are the node's."""
    names = set((parsed.get("--propagate") or "all").lower().split(","))
    if unknown := names - {"all", "none", *RESOURCE_LIMITS}:
        raise make_unknown_name_error("--propagate limit", min(unknown), RESOURCE_LIMITS)
    soft_limits = {name: limit for name, limit in spec.submitter.soft_limits.items() if names & {"all", name}}
    return replace(spec, submitter=spec.submitter._replace(soft_limits=soft_limits))


def _apply_export(parsed: ParsedOptions, builder: JobBuilder) -> None:
    items = split_variables(parsed.get("--export") or "ALL")
    builder.options["clean_env"] = clean = "ALL" not in map(str.upper, items)
    builder.profiles = clean or "--get-user-env" in parsed
    if clean:
        inherited = get_inherited_environment()
        builder.env |= {name: value for name, value in inherited.items() if name.startswith("SLURM_")}
    # Skip bare names that are not set in the environment, which includes ALL, NONE and NIL.
    builder.pass_variables(item for item in items if item in os.environ or not item.isidentifier())


def _apply_array(parsed: ParsedOptions, builder: JobBuilder) -> None:
    text = parsed.get("--array")
    indices, _, max_running = (text or "").partition("%")
    try:
        array = builder.set_array(None if text is None else IndexSet.parse(indices.strip("[]")))
        builder.options["max_running"] = parse_integer(max_running or 0) or None
        if array and array[len(array) - 1] >= 10**notation.INDEX_DIGITS:
            raise InputError(f"an index may have {notation.INDEX_DIGITS} digits")
    except InputError as error:
        raise InputError(f"Batch job submission failed: Invalid job array specification: {error}") from None


def _apply_dependencies(text: str, builder: JobBuilder, site: Site, name: str) -> None:

    def make_error(reason: str) -> InputError:
        return InputError(f"Batch job submission failed: Job dependency problem: {reason}")

    if "?" in text:
        raise make_error("farm cannot wait for either of two jobs; join them with a comma to wait for both")
    for kind, *targets in (item.split(":") for item in text.split(",") if item):
        if kind == "singleton":
            builder.append_option("after_any", *site.client.find_jobs(names=[name], live=True).job_ids)
            continue
        if notation.parse_id(kind):
            kind, targets = "afterany", [kind, *targets]
        if kind not in _DEPENDENCIES:
            raise make_error(
                f"farm does not support {quote_value(kind)}; use {', '.join(_DEPENDENCIES)} or singleton"
            )
        for target in targets or [""]:
            if kind == "after" and "+" in target:
                raise make_error("farm cannot add a delay to `after`; sleep at the start of the script")
            selector = notation.parse_id(target)
            if not (selector and (selection := rows.try_select(site.client, selector))):
                raise make_error(f"there is no job {quote_value(target)}; `sacct` lists the ids")
            is_per_task = builder.array and all(step.is_array for step in rows.list_steps(selection))
            builder.append_option(
                "after" if kind == "aftercorr" and not is_per_task else _DEPENDENCIES[kind], selector
            )


def _apply_files(parsed: ParsedOptions, builder: JobBuilder, name: str) -> None:
    mode = parsed.get("--open-mode") or "truncate"
    if mode not in ("append", "truncate"):
        raise InputError(f"--open-mode {quote_value(mode)} is not append or truncate")
    builder.options["append"] = mode == "append"
    paths = {
        "stdout": parsed.get("--output") or ("slurm-%A_%a.out" if builder.array else "slurm-%j.out"),
        "stderr": parsed.get("--error"),
        "stdin": parsed.get("--input"),
    }
    if paths["stderr"] == paths["stdout"]:
        paths["stderr"] = None
    builder.options["merge_stderr"] = not paths["stderr"]
    values = {"x": name, "u": submission.get_username(), "s": "batch"}
    for stream, path in paths.items():
        if path:
            builder.streams[stream] = parse_file_pattern(path, values, array=builder.array is not None)


def _set_variables(parsed: ParsedOptions, builder: JobBuilder, name: str) -> None:
    variables: dict[str, object] = {
        "JOB_NAME": name,
        "JOB_USER": submission.get_username(),
        "JOB_UID": os.getuid(),
        "JOB_GID": os.getgid(),
        "JOB_PARTITION": builder.queue or "all",
        "JOB_QOS": parsed.get("--qos") or "normal",
        "JOB_ACCOUNT": parsed.get("--account"),
        "JOB_DEPENDENCY": parsed.get("--dependency"),
        "OPEN_MODE": (parsed.get("--open-mode") or "")[:1] or None,
        "GPU_BIND": parsed.get("--gpu-bind"),
        "CLUSTER_NAME": CLUSTER,
        "SUBMIT_DIR": get_current_directory(),
        "SUBMIT_HOST": os.uname().nodename,
    }
    variables |= dict.fromkeys(("JOB_NUM_NODES", "NNODES"), 1)
    variables |= dict.fromkeys(("PROCID", "LOCALID", "NODEID", "GTIDS", "PRIO_PROCESS"), 0)
    runtime_env = builder.runtime_env
    numeric_id = "$FARM_JOB"
    if array := builder.array:
        variables |= {"ARRAY_TASK_COUNT": len(array), "ARRAY_TASK_STEP": array.stride}
        variables |= {"ARRAY_TASK_MIN": array[0], "ARRAY_TASK_MAX": array[len(array) - 1]}
        runtime_env |= {"SLURM_ARRAY_JOB_ID": "$FARM_JOB", "SLURM_ARRAY_TASK_ID": "$FARM_INDEX"}
        numeric_id = f"$((FARM_JOB * 10 ** {notation.INDEX_DIGITS} + FARM_INDEX))"
    builder.env |= {f"SLURM_{key}": str(value) for key, value in variables.items() if value is not None}
    builder.env["ENVIRONMENT"] = "BATCH"
    runtime_env |= {
        "SLURM_JOB_ID": numeric_id,
        "SLURM_JOBID": numeric_id,
        "SLURM_TASK_PID": "$$",
        "TMPDIR": "${TMPDIR:-/tmp}",
    }
    runtime_env |= dict.fromkeys(
        ("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME", "HOSTNAME"), "$FARM_NODE"
    )
    runtime_env |= dict.fromkeys(("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"), "$FARM_CPUS")
    builder.prologue.append("((FARM_ATTEMPT == 1)) || export SLURM_RESTART_COUNT=$((FARM_ATTEMPT - 1))")
