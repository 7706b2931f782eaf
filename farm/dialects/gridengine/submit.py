"""Grid Engine's qsub."""

import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from farm import Job
from farm.dialects import submission
from farm.dialects.builder import JobBuilder, split_variables
from farm.dialects.gridengine import resources
from farm.dialects.gridengine.options import SYNTAX as SYNTAX
from farm.dialects.gridengine.options import TaskRange, is_yes, merge_option_sources, parse_range
from farm.dialects.mail import apply_qsub_mail
from farm.dialects.patterns import INDEX, JOB, NODE, PathPattern, resolve_output_path, substitute_variables
from farm.dialects.pbs.ids import parse_id
from farm.dialects.script import Script
from farm.dialects.site import Site
from farm.dialects.syntax import ParsedOptions, UsageError, VerbatimError
from farm.errors import InputError, RefusedError
from farm.model.job.spec import JobSpec
from farm.model.sweep.indices import IndexSet
lazy from farm.dialects.rows import find_jobs_by_name, try_select

_PATH_VARIABLES = re.compile(r"\$(JOB_ID|JOB_NAME|TASK_ID|USER|HOSTNAME|HOME)")
_REQUEUE_EXIT_CODE, _HOLD_EXIT_CODE = 99, 100


def qsub(parsed: ParsedOptions, script: Script | None, site: Site) -> int:
    """Submit a job. With `-sync y`, wait for it to finish."""
    try:
        spec, parsed = translate_job(parsed, script, site)
        if "-verify" in parsed or parsed.get("-w") in ("e", "v", "p"):
            submission.require_suitable_node(site, spec, "no suitable queues")
        if "-verify" in parsed or parsed.get("-w") in ("v", "p"):
            submission.print_preview(site, spec)
            print("verification: found suitable queue(s)")
            return 0
        sync = is_yes(parsed, "-sync")
        job = submission.submit_job(site, spec)
    except VerbatimError, UsageError:
        raise
    except (InputError, RefusedError) as error:
        raise VerbatimError(f"Unable to run job: {error}\nExiting.") from None
    tasks = spec.labels.get("tasks")
    number = f"{job.id}.{tasks}" if tasks else str(job.id)
    message = f'Your job{"-array" if tasks else ""} {number} ("{spec.name}") has been submitted'
    if sync:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print(number if "-terse" in parsed else message, flush=True)
        return _wait_and_report(job, bool(tasks)) if sync else 0
    except KeyboardInterrupt:
        job.cancel()
        raise VerbatimError("Interrupted!\nPlease wait while qsub shuts down.") from None


def _wait_and_report(job: Job, is_array: bool) -> int:
    """Wait for `job`, print each task's outcome, and return the exit code of the earliest failure."""
    job.wait()
    first_failure = (float("inf"), 0)
    for task in job.tasks():
        name, exit_code = f"{job.id}.{task.index}" if is_array else job.id, submission.get_exit_code(task)
        if task.state in ("succeeded", "failed") and task.signal:
            line = f"Job {name} exited because of signal {_get_signal_name(task.signal)}"
        elif task.state == "succeeded" or task.reason == "exit":
            line = f"Job {name} exited with exit code {exit_code}."
        else:
            line = f"Unable to run job {name}"
        print(line, file=sys.stderr if exit_code else sys.stdout)
        ended = task.ended_at.timestamp() if task.ended_at else float("inf")
        if exit_code and (not first_failure[1] or ended < first_failure[0]):
            first_failure = ended, exit_code
    return first_failure[1]


def _get_signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else str(number)


def translate_job(
    parsed: ParsedOptions, script: Script | None, site: Site, overrides: Mapping[str, Any] | None = None
) -> tuple[JobSpec, ParsedOptions]:
    """Return the job specification, and the merged options from all sources."""
    parsed = merge_option_sources(parsed, script)
    builder = JobBuilder("gridengine", overrides=overrides or {}, ignored=list(parsed.ignored), login=True)
    with builder.report_errors():
        builder.add_errors(parsed.errors)
        if script:
            builder.script, builder.arguments = script, parsed.operands[1:]
            program = script.path or "STDIN"
        elif parsed.operands and parsed.operands[0].strip():
            shell = is_yes(parsed, "-shell", True)
            line = " ".join(parsed.operands) if shell else "exec " + shlex.join(parsed.operands)
            builder.script, program = Script(os.fsencode(line + "\n")), parsed.operands[0].split()[0]
        else:
            raise InputError("-b y needs a command; give one after the options")
        name = builder.set_name(parsed.get("-N") or os.path.basename(program) or "job")
        if parsed.get("-w") not in (None, *"ewnpv"):
            raise UsageError("-w takes e, w, n, p or v; for the job's directory use -wd")
        builder.interpreter = (parsed.get("-S") or "").rpartition(":")[2].split()
        builder.options |= {
            "append": True,
            "tmpdir": True,
            "clean_env": "-V" not in parsed,
            "hold": "-h" in parsed,
            "no_rerun": not is_yes(parsed, "-r", True),
            "requeue_codes": [_REQUEUE_EXIT_CODE],
            "hold_codes": [_HOLD_EXIT_CODE],
            "begin": submission.parse_date_time(parsed.get("-a")),
        }
        builder.labels |= {
            key: text for key, flag in (("account", "-A"), ("project", "-P")) if (text := parsed.get(flag))
        }
        apply_qsub_mail(builder, parsed.get("-m"), parsed.get("-M"))
        builder.pass_variables(split_variables(*parsed.get_all("-v")))
        resources.apply_options(parsed, builder, site)
        task_range = _apply_array(parsed, builder)
        _apply_holds(parsed, builder, site)
        _apply_paths(parsed, builder, name)
        _set_variables(builder, name, task_range, program)
        return builder.build_spec(), parsed


def _apply_array(parsed: ParsedOptions, builder: JobBuilder) -> TaskRange | None:
    text = parsed.get("-t")
    task_range = None if text is None else parse_range(text)
    if task_range and task_range.first == 0:
        raise InputError("job rejected: 0 is an invalid task id; count from 1")
    indices = task_range and range(task_range.first, task_range.last + 1, task_range.step)
    array = builder.set_array(None if indices is None else IndexSet.parse(indices))
    if array and (not task_range or "array" in builder.overrides):
        task_range = TaskRange(array[0], array[len(array) - 1], array.stride)
    if task_range:
        builder.labels["tasks"] = "{}-{}:{}".format(*task_range)
    elif "-tc" in parsed:
        raise InputError('invalid "task concurrency" value in job request; -tc needs -t')
    return task_range


def _apply_holds(parsed: ParsedOptions, builder: JobBuilder, site: Site) -> None:
    for flag, option in (("-hold_jid", "after_any"), ("-hold_jid_ad", "after_each_any")):
        for target in _split_predecessors(parsed.get_list(flag)):
            if re.fullmatch(r"[0-9]+\.[0-9:-]+", target):
                raise InputError(f'denied: job "{target}" not found; {flag} takes whole jobs')
            if re.fullmatch(r"[0-9]{1,15}", target):
                selection = try_select(site.client, target)
                jobs = list(selection.jobs()) if selection else []
            else:
                jobs = find_jobs_by_name(site.client, target, live=True)
            if not jobs:
                builder.ignored.append(f"{flag} {target} (no such job is waiting or running)")
            if flag == "-hold_jid_ad":
                for job in jobs:
                    _check_ranges(builder.labels.get("tasks"), job.labels.get("tasks"), job.total)
            builder.append_option(option, *(job.job for job in jobs))


def _split_predecessors(items: list[str]) -> Iterator[str]:
    """Yield job ids and names. An unknown name is ignored, so an id must never be parsed as a name."""
    for item in items:
        ids = [parse_id(word) or word for word in item.split()]
        yield from (
            ids
            if all(re.fullmatch(r"[0-9]+(\.[0-9:-]+)?", identifier) for identifier in ids)
            else [item.strip()]
        )


def _check_ranges(tasks: str | None, upstream_tasks: str | None, upstream_task_count: int) -> None:
    if not tasks or (not upstream_tasks and upstream_task_count == 1):
        raise InputError('Can only specify "-hold_jid_ad" option with an array job (using "-t" option)')
    if upstream_tasks and tasks.partition(":")[0] != upstream_tasks.partition(":")[0]:
        raise InputError(
            "This array job must have the same range of sub-tasks as the dependent array job "
            "specified with -hold_jid_ad"
        )


def _apply_paths(parsed: ParsedOptions, builder: JobBuilder, name: str) -> None:
    home, (option, directory) = str(Path.home()), parsed.get_last_of("-cwd", "-wd")
    directory = os.path.expanduser((directory or ".").replace("$HOME", home))
    builder.directory = os.path.abspath(directory) if option else home
    stem = name.replace("/", "_")
    values: dict[str, PathPattern] = {
        "JOB_ID": [JOB],
        "JOB_NAME": [stem],
        "TASK_ID": [INDEX if builder.array else "0"],
        "USER": [submission.get_username()],
        "HOSTNAME": [NODE],
        "HOME": [home],
    }
    suffix: PathPattern = [".", INDEX] if builder.array else []
    merged = builder.options["merge_stderr"] = is_yes(parsed, "-j")
    for stream, flag in (("stdin", "-i"), ("stdout", "-o"), ("stderr", "-e"))[: 2 if merged else 3]:
        path = submission.strip_host_prefix(parsed.get(flag) or "")
        parts = substitute_variables(path, _PATH_VARIABLES, values)
        default: PathPattern = [f"{stem}.{flag[1]}", JOB, *suffix]
        if path or stream != "stdin":
            base_directory = builder.overrides.get("cwd") or builder.directory
            builder.streams[stream] = (
                parts if stream == "stdin" else resolve_output_path(parts, base_directory, default)
            )


def _set_variables(builder: JobBuilder, name: str, task_range: TaskRange | None, program: str) -> None:
    bounds = map(str, task_range) if task_range else ["undefined"] * 3
    builder.env |= zip(("SGE_TASK_FIRST", "SGE_TASK_LAST", "SGE_TASK_STEPSIZE"), bounds, strict=True)
    builder.env |= submission.get_origin_variables("SGE_O_")
    builder.env |= dict.fromkeys(("JOB_NAME", "REQUEST", "REQNAME"), name)
    builder.env |= {
        "JOB_SCRIPT": program,
        "QUEUE": "all.q" if builder.queue in (None, "all") else str(builder.queue),
        "ENVIRONMENT": "BATCH",
        "NHOSTS": "1",
        "NQUEUES": "1",
        "SGE_CELL": "default",
        "SGE_ARCH": resources.ARCH,
        "ARC": resources.ARCH,
        "SGE_ACCOUNT": builder.labels.get("account", "sge"),
    }
    builder.runtime_env |= {
        "JOB_ID": "$FARM_JOB",
        "SGE_TASK_ID": "$FARM_INDEX" if task_range else "undefined",
        "NSLOTS": "$FARM_CPUS",
        "HOSTNAME": "$FARM_NODE",
        "RESTARTED": "$((FARM_ATTEMPT > 1))",
        "TMP": "$TMPDIR",
        "SGE_JOB_SPOOL_DIR": "$TMPDIR",
        "SGE_CWD_PATH": "$PWD",
    }
    for stream in ("stdin", "stdout", "stderr"):
        pattern = builder.streams.get(stream) or (stream == "stderr" and builder.streams["stdout"])
        builder.export_path(f"SGE_{stream.upper()}_PATH", pattern or [os.devnull])
    if "pe" in builder.labels:
        builder.env["PE"] = builder.labels["pe"]
        builder.runtime_env["PE_HOSTFILE"] = "$TMPDIR/pe_hostfile"
        builder.prologue.append('echo "$FARM_NODE $NSLOTS $QUEUE@$FARM_NODE UNDEFINED" >"$PE_HOSTFILE"')
