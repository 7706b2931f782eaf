"""The qsub of TORQUE and PBS Pro."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from farm.dialects import submission
from farm.dialects.builder import JobBuilder, split_variables
from farm.dialects.mail import apply_qsub_mail
from farm.dialects.patterns import INDEX, JOB, NODE, PathPattern, resolve_output_path, substitute_variables
from farm.dialects.pbs import resources
from farm.dialects.pbs.ids import SERVER, format_id, parse_id
from farm.dialects.pbs.options import SYNTAX as SYNTAX
from farm.dialects.script import Script
from farm.dialects.site import Site
from farm.dialects.syntax import ParsedOptions
from farm.errors import InputError
from farm.model.job.context import get_current_directory
from farm.model.job.spec import JobSpec
from farm.model.sweep.indices import IndexSet
from farm.model.values import prefix_errors, quote_value

_PATH_VARIABLES = re.compile(
    r"(\^array_index\^|\$\{(?:{0})\}|\$(?:{0}))".replace(
        "{0}", "PBS_JOBID|PBS_JOBNAME|PBS_ARRAYID|PBS_ARRAY_INDEX|PBS_O_WORKDIR|PBS_O_HOME|HOME|USER|HOSTNAME"
    )
)
_DEPENDENCIES = {
    "after": "after_start",
    "afterstart": "after_start",
    "afterok": "after",
    "afterany": "after_any",
    "afternotok": "after_fail",
}


def qsub(parsed: ParsedOptions, script: Script | None, site: Site) -> int:
    """Submit a job. With `-W block=true`, wait for it to finish."""
    spec, parsed = translate_job(parsed, script, site)
    if "--dry-run" in parsed:
        submission.print_preview(site, spec)
        return 0
    index = "" if spec.steps[0].sweep.is_sweep else None
    wait = _parse_attributes(parsed).get("block", "").lower() == "true"
    return submission.submit_and_wait(
        site, spec, lambda job: None if "-z" in parsed else format_id(job, index), wait=wait
    )


def translate_job(
    parsed: ParsedOptions, script: Script | None, site: Site, overrides: Mapping[str, Any] | None = None
) -> tuple[JobSpec, ParsedOptions]:
    """Return the job specification, and the command-line options merged with the directives."""
    builder = JobBuilder("pbs", overrides=overrides or {}, login=True, directory=str(Path.home()))
    with builder.report_errors():
        if script:
            prefix = parsed.get("-C")
            parsed = (
                script.parse_directives(SYNTAX, "#PBS" if prefix is None else prefix, indented=True) + parsed
            )
            builder.add_errors(parsed.errors)
            builder.script, builder.arguments = script, parsed.operands[1:]
        elif parsed.operands:
            builder.script = Script(os.fsencode(f"exec {shlex.join(parsed.operands)}\n"))
        else:
            raise InputError("there is nothing to run; give a command after --")
        name = builder.set_name(parsed.get("-N") or os.path.basename(builder.script.path or "STDIN"))
        if (rerun := parsed.get("-r")) not in (None, "y", "n"):
            raise InputError(f"-r {quote_value(rerun)} is not y or n")
        builder.ignored += parsed.ignored
        builder.interpreter = (parsed.get("-S") or "").partition("@")[0].split()
        builder.options |= {
            "tmpdir": True,
            "clean_env": "-V" not in parsed,
            "hold": "-h" in parsed,
            "no_rerun": rerun == "n",
            "begin": submission.parse_date_time(parsed.get("-a")),
        }
        if account := parsed.get("-A"):
            builder.labels["account"] = account
        # PBS mails about an abort by default. farm does that only for a job that names a recipient.
        apply_qsub_mail(builder, parsed.get("-m") or (parsed.get("-M") and "a"), parsed.get("-M"))
        builder.pass_variables(split_variables(*parsed.get_all("-v")))
        flag, array = parsed.get_last_of("-t", "-J")
        indices, _, max_running = (array or "").partition("%")
        with builder.defer_errors(), prefix_errors(str(flag)):
            builder.set_array(IndexSet.parse(indices) if flag else None)
        builder.options["max_running"] = max_running or None
        resources.apply_options(parsed, builder, site)
        builder.options["exclusive"] = "-n" in parsed or builder.options.get("exclusive", False)
        for key, value in _parse_attributes(parsed).items():
            with builder.defer_errors():
                _apply_attribute(builder, key, value)
        if directory := parsed.get_last_of("-d", "-w")[1]:
            builder.directory = os.path.abspath(os.path.expanduser(directory))
        _apply_paths(parsed, builder, name, "." if flag == "-J" else "-")
        _set_variables(builder, name, _get_work_directory(parsed))
        spec = builder.build_spec()
        if (umask := _parse_attributes(parsed).get("umask")) is not None:
            if not re.fullmatch("0?[0-7]{1,3}", umask):
                raise InputError(f"-W umask={quote_value(umask)} is not octal; write it like 0022")
            spec = replace(spec, umask=int(umask, 8))
        return spec, parsed


def _parse_attributes(parsed: ParsedOptions) -> dict[str, str]:
    """Parse `-W a=1,b=2`, where a value may contain commas. Repeated `depend` values are combined."""
    attributes: dict[str, str] = {}
    for text in parsed.get_all("-W"):
        for key, _, value in (item.partition("=") for item in re.split(r",(?=\w+=)", text)):
            attributes[key] = f"{attributes[key]},{value}" if key == "depend" and key in attributes else value
    return attributes


def _apply_attribute(builder: JobBuilder, key: str, value: str) -> None:
    if key == "depend":
        for kind, *targets in (item.split(":") for item in value.split(",") if item):
            if (option := _DEPENDENCIES.get(kind.removesuffix("array"))) is None:
                raise InputError(
                    f"farm does not support depend={quote_value(kind)}; use {', '.join(_DEPENDENCIES)}"
                )
            for target in targets or [""]:
                if not (selector := parse_id(target)):
                    raise InputError(
                        f"-W depend: {quote_value(target)} is not a job id; write it like afterok:12"
                    )
                if option in ("after_start", "after_any"):
                    # In PBS, a job that is deleted before it runs satisfies no dependency.
                    builder.append_option("after_first_start", selector.partition(".")[0])
                builder.append_option(option, selector)
    elif key == "max_run_subjobs":
        builder.options["max_running"] = value
    elif key == "group_list":
        builder.ignored.append(f"-W {key}={value}")
    elif key == "block":
        if value.lower() not in ("true", "false"):
            raise InputError(f"-W block={quote_value(value)} is not true or false")
    elif key != "umask":
        raise InputError(
            f"farm does not support -W {quote_value(key)}; do that in the script, or leave it out"
        )


def _get_work_directory(parsed: ParsedOptions) -> str:
    """Return the value of PBS_O_WORKDIR."""
    directory = parsed.get("-w")
    return os.path.abspath(os.path.expanduser(directory)) if directory else get_current_directory()


def _apply_paths(parsed: ParsedOptions, builder: JobBuilder, name: str, separator: str) -> None:
    """Set the output paths. They are relative to the submission directory, not the job's directory."""
    origin, stem, join = get_current_directory(), name.replace("/", "_"), parsed.get("-j") or "n"
    if join not in ("oe", "eo", "n"):
        raise InputError(f"-j {quote_value(join)} is not oe, eo or n")
    index: PathPattern = [INDEX] if builder.array else []
    variables: dict[str, PathPattern] = {
        "PBS_JOBID": [JOB, "[", INDEX, f"].{SERVER}"] if index else [JOB, f".{SERVER}"],
        "PBS_JOBNAME": [stem],
        "PBS_O_WORKDIR": [_get_work_directory(parsed)],
        "USER": [submission.get_username()],
        "HOSTNAME": [NODE],
    }
    variables |= dict.fromkeys(("PBS_ARRAYID", "PBS_ARRAY_INDEX"), index)
    variables |= dict.fromkeys(("HOME", "PBS_O_HOME"), (str(Path.home()),))
    values = {template % key: value for key, value in variables.items() for template in ("$%s", "${%s}")}
    streams = {"stdout": "o", "stderr": "e"} if join == "n" else {"stdout": join[0]}
    builder.options["merge_stderr"] = join != "n"
    for stream, letter in streams.items():
        path = submission.strip_host_prefix(parsed.get(f"-{letter}") or "")
        suffix = [separator, *index] if index else []
        default = [f"{stem}.{letter}", JOB, *suffix]
        parts = resolve_output_path(
            substitute_variables(path, _PATH_VARIABLES, values | {"^array_index^": index}), origin, default
        )
        # TORQUE appends the index to an explicit file name too, so that each task has its own file.
        task_suffix = suffix if separator == "-" and INDEX not in parts and path != os.devnull else []
        builder.streams[stream] = [
            *([] if str(parts[0]).startswith("/") else [origin + "/"]),
            *parts,
            *task_suffix,
        ]


def _set_variables(builder: JobBuilder, name: str, work_directory: str) -> None:
    queue = builder.queue or "all"
    builder.env |= submission.get_origin_variables("PBS_O_")
    builder.env |= {
        "PBS_O_WORKDIR": work_directory,
        "PBS_JOBNAME": name,
        "PBS_QUEUE": queue,
        "PBS_O_QUEUE": queue,
        "PBS_SERVER": SERVER,
        "PBS_ENVIRONMENT": "PBS_BATCH",
        "ENVIRONMENT": "BATCH",
        "PBS_NUM_NODES": "1",
        "PBS_NODENUM": "0",
        "PBS_TASKNUM": "1",
    }
    if builder.options.get("time"):
        builder.env["PBS_WALLTIME"] = str(builder.options["time"])
    runtime_env = builder.runtime_env
    # TORQUE's `ppn` counts MPI processes. PBS Pro's `ncpus` is divided among `mpiprocs` processes.
    process_count = builder.labels.get("mpiprocs")
    runtime_env |= dict.fromkeys(("PBS_NP", "PBS_NUM_PPN"), process_count or "$FARM_CPUS")
    if "ompthreads" not in builder.labels:
        divisor = process_count or "1"
        runtime_env["NCPUS"] = f"$((FARM_CPUS > {divisor} ? FARM_CPUS / {divisor} : 1))"
        if divisor != "1" and "OMP_NUM_THREADS" not in builder.env:
            runtime_env["OMP_NUM_THREADS"] = "$NCPUS"
    runtime_env["PBS_JOBID"] = format_id("${FARM_JOB}", "$FARM_INDEX" if builder.array else None)
    runtime_env |= {"PBS_NODEFILE": "$TMPDIR/pbs_nodefile", "PBS_JOBDIR": "$PWD"}
    if builder.array:
        runtime_env |= dict.fromkeys(("PBS_ARRAYID", "PBS_ARRAY_INDEX"), "$FARM_INDEX")
        runtime_env["PBS_ARRAY_ID"] = format_id("${FARM_JOB}", "")
    builder.prologue.append(
        'for ((farm_n = PBS_NP; farm_n--; )); do echo "$FARM_NODE"; done >"$PBS_NODEFILE"'
    )
