"""scancel and scontrol."""

import os
import re
import signal
from collections.abc import Callable
from typing import Any

from farm import Client, Selection
from farm.dialects import rows
from farm.dialects.commands import print_error
from farm.dialects.formatting import format_local_time
from farm.dialects.rows import Row
from farm.dialects.site import Site
from farm.dialects.slurm import cluster, columns, fields, notation
from farm.dialects.slurm.status import INVALID_ID, make_step_filter
from farm.dialects.syntax import Syntax, UsageError, VerbatimError
from farm.errors import InputError, RefusedError
from farm.model import limits
from farm.model.hosts import expand_hosts
from farm.model.job.option_parsers import parse_signal
from farm.model.values import make_unknown_name_error, parse_integer
lazy from farm.dialects.alter import alter_job
lazy from farm.dialects.builder import JobBuilder

SCANCEL = Syntax(
    "permute",
    "--user/-u= --me --name/-n/--jobname= --partition/-p= --state/-t= --nodelist/-w= --account/-A= "
    "--signal/-s= --batch/-b --full/-f --verbose/-v",
    ignored="--clusters/-M= --quiet/-Q --ctld --hurry/-H",
    rejected={"--interactive/-i --qos/-q= --reservation/-R= --wckey= --sibling=": "give the ids of the jobs"},
)
SCONTROL = Syntax("permute", "--oneliner/-o", ignored="--details/-d --all/-a --clusters/-M= --quiet/-Q")
_UPDATES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "timelimit": ("time", notation.parse_time),
    "arraytaskthrottle": ("max_running", parse_integer),
    "nice": ("priority", lambda text: -parse_integer(text, -1000, 1000)),
    "numcpus": ("cpus", str),
    "minmemorynode": ("mem", notation.parse_size),
    "reqnodelist": ("node", str),
    "excnodelist": ("exclude", str),
}


def _parse_selector(text: str) -> str:
    if not (selector := notation.parse_id(text)):
        raise InputError(f"Invalid job id {text}")
    return selector


def scancel(args: list[str]) -> int:
    """Cancel or signal jobs. As in Slurm, cancelling an unknown or finished job is not an error."""
    parsed, client = SCANCEL.parse(args).reject_empty_values(), Client()
    selectors = [_parse_selector(text.removesuffix(".batch")) for text in notation.split_ids(parsed.operands)]
    users = [client.owner] if "--me" in parsed else parsed.get_list("--user")
    # Unlike in squeue, the value of --name is not split at commas.
    names = [name[: limits.NAME_LENGTH] for name in parsed.get_all("--name")]
    has_filter = any(option in parsed for option in ("--name", "--partition", "--nodelist", "--account"))
    if not (selectors or users or has_filter or "--state" in parsed):
        raise InputError("No job identification provided")
    signal_number = parse_signal(parsed.get("--signal") or "KILL")
    # srun forwards signals to its tasks, but it cannot catch SIGSTOP.
    if signal_number == signal.SIGSTOP and "--batch" not in parsed and "--full" not in parsed:
        raise InputError("STOP cannot be sent to steps alone; add --full to stop the whole job")
    if selectors:
        selection = rows.select_existing(client, selectors)
        existing_ids = set(selection.job_ids if selection else ())
        missing = [selector for selector in selectors if int(selector.partition(".")[0]) not in existing_ids]
    else:
        ids = [
            job
            for user in users or [client.owner]
            for job in client.find_jobs(user, names, live=True).job_ids
        ]
        selection, missing = rows.select_existing(client, ids), []
    if selection and (has_filter or (users and selectors)):
        jobs = (step.job for step in filter(make_step_filter(parsed, names), rows.list_steps(selection)))
        matching_ids = {job.job for job in jobs if not users or job.owner in users}
        selection = rows.select_existing(
            client,
            [
                selector
                for selector in selectors or matching_ids
                if int(str(selector).partition(".")[0]) in matching_ids
            ],
        )
    if selection and (nodes := expand_hosts(parsed.get_all("--nodelist"))):
        selection = selection.filter(ran_on=nodes, state=rows.RUNNING)
    if selection and (states := fields.parse_states(parsed.get_list("--state"))):
        task_states = rows.PENDING * ("PENDING" in states) + rows.RUNNING * ("RUNNING" in states)
        selection = selection.filter(state=task_states) if task_states else None
    if selection and signal_number == signal.SIGKILL:
        selection.cancel(wait=False)
    elif selection and "--full" in parsed and signal_number in (signal.SIGSTOP, signal.SIGCONT):
        selection.signal(signal_number)
    elif selection:
        if "--batch" in parsed or "--full" in parsed:
            selection.signal(signal_number, only="command")
        if "--batch" not in parsed:
            selection.signal(signal_number, only=notation.STEP_PROCESS)
    for selector in missing if "--verbose" in parsed or signal_number != signal.SIGKILL else ():
        print_error(
            f"scancel: error: Kill job error on job id {selector.replace('.', '_')}: Invalid job id specified"
        )
    return int(bool(missing) and signal_number != signal.SIGKILL)


def scontrol(args: list[str]) -> int:
    """Show jobs, nodes, partitions or the configuration, or hold, release, requeue or update jobs."""
    parsed = SCONTROL.parse(args)
    subcommand, *operands = parsed.operands or [""]
    one_line = "--oneliner" in parsed
    match subcommand.lower(), [word.lower() for word in operands[:1]]:
        case "show", ["hostname" | "hostnames"]:
            print(*expand_hosts(operands[1:] or os.environ.get("SLURM_JOB_NODELIST", "")), sep="\n")
        case "show", ["job" | "jobs" | "jobid"]:
            client = Client()
            selection = (
                _select_jobs(client, operands[1:]) if operands[1:] else client.select(user="all", live=True)
            )
            blocks = [_describe_job(row) for row in rows.list_rows(selection, rows.ALL)]
            _write_blocks(blocks, one_line, "No jobs in the system")
        case "show", ["config"]:
            print(cluster.CONFIGURATION)
        case "show", ["node" | "nodes"]:
            _write_blocks(
                cluster.describe_nodes(Site(Client()), operands[1:]), one_line, "No nodes in the system"
            )
        case "show", ["partition" | "partitions"]:
            _write_blocks(
                cluster.describe_partitions(Site(Client()), operands[1:]), one_line, "No such partition"
            )
        case "hold" | "uhold", [_]:
            _select_jobs(Client(), operands).hold()
        case "release", [_]:
            _select_jobs(Client(), operands).release()
        case "requeue" | "requeuehold", [_]:
            _requeue_tasks(_select_jobs(Client(), operands), hold=subcommand.lower() == "requeuehold")
        case "update", [_]:
            _update_job(operands)
        case "ping", _:
            Client().config()
            print("Slurmctld(primary) at farm is UP")
        case _:
            raise UsageError(
                "farm has show job|node|partition|hostnames|config, hold, release, requeue, update and ping"
            )
    return 0


def _select_jobs(client: Client, args: list[str]) -> Selection:
    return client.select(*_resolve_selectors(client, args))


def _resolve_selectors(client: Client, args: list[str]) -> list[str]:
    ids = notation.split_ids(re.sub("(?i)^job(id)?=", "", word) for word in args)
    selectors = [selector for selector in map(_parse_selector, ids) if rows.try_select(client, selector)]
    if not selectors or len(selectors) < len(ids):
        raise VerbatimError(INVALID_ID)
    return selectors


def _requeue_tasks(selection: Selection, *, hold: bool) -> None:
    # A job that requeues itself receives SIGTERM before this returns. scontrol must survive it, or the script
    # would see a failure.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for step in rows.list_steps(selection):
        if not step.scheduling.rerun:
            raise VerbatimError(f"Requested operation is presently disabled for job {step.job.job}")
    if set(selection.progress().counts) <= {"cancelled", "skipped"}:
        raise RefusedError("a cancelled job cannot be requeued; submit it again")
    if hold:
        selection.hold()
    # Requeue before the retry. Otherwise the requeue could kill a task that the retry has just started.
    selection.requeue()
    selection.filter(state=["failed", "succeeded"]).retry()


def _update_job(args: list[str]) -> None:
    client = Client()
    changes = {key.lower(): value for key, _, value in (word.partition("=") for word in args)}
    if not (job := changes.pop("jobid", None) or changes.pop("job", None)):
        raise InputError("farm updates only jobs; give JobId=N, or see `farm node`")
    if not changes:
        raise InputError("there is nothing to update; give a field such as TimeLimit=30")
    selectors, builder = _resolve_selectors(client, [job]), JobBuilder("slurm")
    for key, value in changes.items():
        if key == "partition":
            Site(client).apply_queues(builder, (value or "all").split(","))
        elif key in _UPDATES:
            builder.options[_UPDATES[key][0]] = _UPDATES[key][1](value)
        else:
            raise make_unknown_name_error("field to update", key, [*_UPDATES, "partition"])
    if not sum(alter_job(client, selector, builder) for selector in selectors):
        raise RefusedError(f"job {job} has started or finished and cannot be modified")


def _write_blocks(blocks: list[list[str]], one_line: bool, empty_message: str) -> None:
    for lines in blocks:
        print(" ".join(lines) if one_line else "\n   ".join(lines) + "\n")
    if not blocks:
        print(empty_message)


def _describe_job(row: Row) -> list[str]:
    job, scheduling, env = row.job, row.scheduling, row.step.details.launch.env
    values = {
        name: field.get_value(row) for name, field in (columns.QUEUE_NAMES | columns.ACCOUNTING).items()
    }
    array = f" ArrayJobId={job.job} ArrayTaskId={fields.format_indices(row)}" * row.is_array
    array += f" ArrayTaskThrottle={scheduling.max_running}" * bool(row.is_array and scheduling.max_running)
    restarts = columns.count_restarts(row)
    end = (
        format_local_time(row.ended_at, unknown="Unknown")
        if not (row.node and scheduling.time)
        else values["endtime"]
    )
    return [
        f"JobId={fields.get_numeric_id(row)}{array} JobName={row.name}",
        f"UserId={job.owner}({env.get('SLURM_JOB_UID', '')})",
        f"Priority={values['prioritylong']} Nice={-scheduling.priority} "
        f"Account={values['account'] or '(null)'} QOS={values['qos']}",
        f"JobState={values['state']} Reason={values['reason']} Dependency={values['dependency']}",
        f"Requeue={int(scheduling.rerun)} Restarts={restarts} BatchFlag=1 Reboot=0 "
        f"ExitCode={values['exitcode']}",
        f"RunTime={values['elapsed']} TimeLimit={values['timelimit']} TimeMin=N/A",
        f"SubmitTime={values['submit']}",
        f"StartTime={values['start']} EndTime={end} Deadline=N/A",
        f"Partition={row.queue}",
        f"NodeList={row.node or '(null)'}",
        *([f"BatchHost={row.node}"] if row.node else []),
        f"NumNodes=1 NumCPUs={values['numcpus']} NumTasks={env.get('SLURM_NTASKS', 1)} "
        f"CPUs/Task={env.get('SLURM_CPUS_PER_TASK', 1)}",
        f"TRES={values['reqtres']}",
        f"MinCPUsNode={scheduling.cpus} MinMemoryNode={values['reqmem']} MinTmpDiskNode=0",
        f"Command={values['command']}",
        f"WorkDir={values['workdir']}",
        f"StdErr={row.get_path('stderr')}",
        f"StdIn={row.get_path('stdin') or os.devnull}",
        f"StdOut={row.get_path('stdout')}",
    ]
