"""The columns of squeue, sacct and scontrol."""

import grp
import math
import sys
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from farm.dialects import rows
from farm.dialects.formatting import format_local_time
from farm.dialects.notes import QUEUE_GROUP
from farm.dialects.rows import Row
from farm.dialects.slurm import notation
from farm.dialects.slurm.fields import (
    STATES,
    format_indices,
    format_job_id,
    get_numeric_id,
    get_reason,
    get_state,
)
from farm.dialects.slurm.notation import format_duration

_DEPENDENCIES = {
    "after": "afterok",
    "after_fail": "afternotok",
    "after_each": "aftercorr",
    "after_start": "after",
}


def _format_dependencies(row: Row) -> str:
    after = row.step.status.after if row.state in ("waiting", "held") else ()
    parts = (
        f"{_DEPENDENCIES.get(kind, 'afterany')}:{upstream.partition(':')[0]}(unfulfilled)"
        for kind, upstream in after
        if kind != "after_first_start"
    )
    return ",".join(parts) or "(null)"


def _format_exit_code(row: Row) -> str:
    """Format `CODE:SIGNAL`. A failure with neither, such as a failure to start, is shown as `1:0`."""
    attempt = row.attempt
    code, signal_number = (attempt.exit_code or 0, attempt.signal or 0) if attempt else (0, 0)
    return "1:0" if row.state == "failed" and not (code or signal_number) else f"{code}:{signal_number}"


def _format_expected_end(row: Row) -> str:
    if row.state in rows.RUNNING and row.started_at:
        return (
            format_local_time(row.started_at + timedelta(seconds=row.scheduling.time))
            if row.scheduling.time
            else "NONE"
        )
    return format_local_time(row.ended_at, unknown="N/A")


def _format_time_limit(row: Row, *, short: bool = False, remaining: bool = False) -> str:
    seconds = row.scheduling.time
    return (
        format_duration(max(0, seconds - row.elapsed_seconds * remaining), short=short)
        if seconds
        else "UNLIMITED"
    )


def _format_cpu_time(row: Row) -> str:
    if not row.attempt or (seconds := row.attempt.cpu_seconds) is None:
        return ""
    return format_duration(seconds) if seconds >= 3600 else f"{int(seconds // 60):02}:{seconds % 60:06.3f}"


def _format_max_rss(row: Row) -> str:
    size = row.attempt and row.attempt.max_rss_bytes
    return f"{size >> 10}K" if size else ""


def get_requested_memory(row: Row) -> int:
    """Return the memory as it was requested: for each CPU under `--mem-per-cpu`, and otherwise in total."""
    per_cpu = int(row.step.notes.get("mem_per_cpu", 0))
    return per_cpu if per_cpu * row.scheduling.cpus == row.scheduling.mem else row.scheduling.mem


def count_allocated_cpus(row: Row) -> int:
    """Return the CPUs of the row's attempt, which can exceed the request, or else the request."""
    return row.attempt.cpus if row.attempt else row.scheduling.cpus


def count_restarts(row: Row) -> int:
    """Return the number of attempts before the one that the row describes."""
    return max(0, len(row.attempts) - (row.state not in rows.PENDING))


def _get_group_name(row: Row) -> str:
    group_id = row.step.details.launch.env.get("SLURM_JOB_GID", "")
    try:
        return grp.getgrgid(int(group_id)).gr_name
    except KeyError, ValueError:
        return group_id


def _format_features(row: Row) -> str:
    queue_clause = row.step.notes.get(QUEUE_GROUP)
    return "&".join(text for text in map("|".join, row.step.requested_groups) if text != queue_clause)


def _format_licenses(row: Row) -> str:
    return ",".join(f"{name}:{count}" for name, count in row.scheduling.resources.items()) or "(null)"


def _count_pending_seconds(row: Row) -> int:
    return int(((row.started_at or row.ended_at or datetime.now(UTC)) - row.job.submitted_at).total_seconds())


def _format_tres(row: Row) -> str:
    scheduling = row.scheduling
    gpus, memory = (
        f",gres/gpu={scheduling.gpus}" * bool(scheduling.gpus),
        f",mem={notation.format_memory(scheduling.mem)}",
    )
    return f"cpu={scheduling.cpus}{gpus}{memory * bool(scheduling.mem)},node=1"


class Field(NamedTuple):
    """A column. `width` applies to sacct, and a negative width aligns left."""

    title: str
    get_value: Callable[[Row], object]
    width: int = 10


def _make_label_getter(name: str, default: str = "") -> Callable[[Row], object]:
    return lambda row: " ".join(row.job.labels.get(name, default).split())


def _make_variable_getter(name: str, default: str = "") -> Callable[[Row], object]:
    return lambda row: " ".join(row.step.details.launch.env.get(name, default).split())


def _make_constant_getter(value: object) -> Callable[[Row], object]:
    return lambda row: value


_get_qos = _make_variable_getter("SLURM_JOB_QOS", "normal")
_CONSTANT_SQUEUE_COLUMNS = (
    "d:mintmpdisk:MIN_TMP_DISK:0 H:sockets:SOCKETS_PER_NODE:* I:cores:CORES_PER_SOCKET:* "
    "J:threads:THREADS_PER_CORE:* O:contiguous:CONTIGUOUS:0 s:selectjobinfo:SELECT_JOBINFO: "
    "v:reservation:RESERVATION:(null) w:wckey:WCKEY:(null) X:corespec:CORE_SPEC:N/A "
    "Y:schednodes:SCHEDNODES:(null) :cluster:CLUSTER:farm :batchflag:BATCH_FLAG:1 :reboot:REBOOT:0 "
    ":maxnodes:MAX_NODES:1 :boardspernode:BOARDS_PER_NODE:0 :associd:ASSOC_ID:0"
)
"""The fields that have one value for every farm job, as `LETTER:NAME:TITLE:VALUE`."""
_UNUSED_SQUEUE_COLUMNS = (
    "admin_comment allocnodes allocsid burstbuffer burstbufferstate clusterfeature container cpufreq "
    "cpus-per-tres deadline delayboot hetjobid hetjobidset hetjoboffset lastschedeval maxcpus mcslabel "
    "mem-per-tres mintime network ntperboard ntpercore ntpersocket origin originraw preempttime prefer "
    "profile reqswitch resizetime resvport siblingsactive siblingsactiveraw siblingsviable "
    "siblingsviableraw sperboard system_comment tres-bind tres-freq tres-per-socket tres-per-step "
    "wait4switch"
)
_UNUSED_SACCT_COLUMNS = (
    "AdminComment AssocID AveCPU AveCPUFreq AveDiskRead AveDiskWrite AvePages AveRSS AveVMSize BlockID "
    "ConsumedEnergy ConsumedEnergyRaw Container DBIndex Flags Layout MaxDiskRead MaxDiskReadNode "
    "MaxDiskReadTask MaxDiskWrite MaxDiskWriteNode MaxDiskWriteTask MaxPages MaxPagesNode MaxPagesTask "
    "MaxRSSTask MaxVMSize MaxVMSizeNode MaxVMSizeTask McsLabel MinCPU MinCPUNode MinCPUTask QOSRAW "
    "ReqCPUFreq ReqCPUFreqGov ReqCPUFreqMax ReqCPUFreqMin Reservation ReservationId ResvCPU ResvCPURAW "
    "SubmitLine SystemComment SystemCPU UserCPU WCKey WCKeyID"
)
# Each entry has the letter for `squeue -o` if there is one, the name for `squeue -O`, and the column.
_SQUEUE_COLUMNS: list[tuple[str, str, Field]] = [
    ("i", "jobarrayid", Field("JOBID", format_job_id)),
    ("A", "jobid", Field("JOBID", get_numeric_id)),
    ("F", "arrayjobid", Field("ARRAY_JOB_ID", lambda row: row.job.job)),
    ("K", "arraytaskid", Field("ARRAY_TASK_ID", format_indices)),
    ("j", "name", Field("NAME", lambda row: row.name)),
    ("u", "username", Field("USER", lambda row: row.job.owner)),
    ("P", "partition", Field("PARTITION", lambda row: row.queue)),
    ("t", "statecompact", Field("ST", lambda row: STATES[get_state(row)])),
    ("T", "state", Field("STATE", get_state)),
    ("M", "timeused", Field("TIME", lambda row: format_duration(row.elapsed_seconds, short=True))),
    ("l", "timelimit", Field("TIME_LIMIT", lambda row: _format_time_limit(row, short=True))),
    ("L", "timeleft", Field("TIME_LEFT", lambda row: _format_time_limit(row, short=True, remaining=True))),
    ("r", "reason", Field("REASON", get_reason)),
    ("R", "reasonlist", Field("NODELIST(REASON)", lambda row: row.node or f"({get_reason(row)})")),
    ("N", "nodelist", Field("NODELIST", lambda row: row.node)),
    ("B", "batchhost", Field("EXEC_HOST", lambda row: row.node or "n/a")),
    ("S", "starttime", Field("START_TIME", lambda row: format_local_time(row.started_at, unknown="N/A"))),
    ("e", "endtime", Field("END_TIME", _format_expected_end)),
    ("V", "submittime", Field("SUBMIT_TIME", lambda row: format_local_time(row.job.submitted_at))),
    ("C", "numcpus", Field("CPUS", count_allocated_cpus)),
    ("c", "mincpus", Field("MIN_CPUS", lambda row: row.scheduling.cpus)),
    ("D", "numnodes", Field("NODES", lambda row: 1)),
    ("m", "minmemory", Field("MIN_MEMORY", lambda row: notation.format_memory(get_requested_memory(row)))),
    (
        "b",
        "gres",
        Field(
            "TRES_PER_NODE", lambda row: f"gres:gpu:{row.scheduling.gpus}" if row.scheduling.gpus else "N/A"
        ),
    ),
    ("Z", "workdir", Field("WORK_DIR", lambda row: row.get_path("cwd"))),
    (
        "o",
        "command",
        Field("COMMAND", lambda row: " ".join(row.step.details.launch.text.split("\n"))),
    ),
    ("k", "comment", Field("COMMENT", _make_label_getter("comment", "(null)"))),
    ("a", "account", Field("ACCOUNT", _make_label_getter("account", "(null)"))),
    ("q", "qos", Field("QOS", _get_qos)),
    ("Q", "prioritylong", Field("PRIORITY", lambda row: row.scheduling.priority + 1000)),
    ("E", "dependency", Field("DEPENDENCY", _format_dependencies)),
    ("p", "priority", Field("PRIORITY", lambda row: f"{(row.scheduling.priority + 1000) / 2000:.14f}")),
    ("y", "nice", Field("NICE", lambda row: -row.scheduling.priority)),
    ("f", "feature", Field("FEATURES", lambda row: _format_features(row) or "(null)")),
    ("g", "groupname", Field("GROUP", _get_group_name)),
    ("G", "groupid", Field("GROUP", _make_variable_getter("SLURM_JOB_GID"))),
    ("U", "userid", Field("UID", _make_variable_getter("SLURM_JOB_UID"))),
    ("h", "oversubscribe", Field("OVER_SUBSCRIBE", lambda row: "NO" if row.scheduling.exclusive else "OK")),
    ("n", "reqnodes", Field("REQ_NODES", lambda row: ",".join(row.scheduling.nodes))),
    ("x", "excnodes", Field("EXC_NODES", lambda row: ",".join(row.scheduling.exclude))),
    ("W", "licenses", Field("LICENSES", _format_licenses)),
    ("z", "sct", Field("S:C:T", _make_constant_getter("*:*:*"))),
    ("", "nodes", Field("NODELIST", lambda row: row.node)),
    ("", "numtasks", Field("TASKS", _make_variable_getter("SLURM_NTASKS", "1"))),
    ("", "ntpernode", Field("NTASKS_PER_NODE", _make_variable_getter("SLURM_NTASKS_PER_NODE", "0"))),
    ("", "cpus-per-task", Field("CPUS_PER_TASK", _make_variable_getter("SLURM_CPUS_PER_TASK", "1"))),
    ("", "pendingtime", Field("PENDING_TIME", _count_pending_seconds)),
    ("", "requeue", Field("REQUEUE", lambda row: int(row.scheduling.rerun))),
    ("", "restartcnt", Field("RESTART_COUNT", count_restarts)),
    ("", "exit_code", Field("EXIT_CODE", _format_exit_code)),
    ("", "derivedec", Field("DERIVED_EC", _format_exit_code)),
    ("", "tres-alloc", Field("TRES_ALLOC", _format_tres)),
    ("", "stdin", Field("STDIN", lambda row: row.get_path("stdin") or "/dev/null")),
    ("", "stdout", Field("STDOUT", lambda row: row.get_path("stdout"))),
    ("", "stderr", Field("STDERR", lambda row: row.get_path("stderr"))),
    *(
        (letter, name, Field(title, _make_constant_getter(value)))
        for letter, name, title, value in (item.split(":") for item in _CONSTANT_SQUEUE_COLUMNS.split())
    ),
    *(
        ("", name, Field(name.upper(), _make_constant_getter("N/A")))
        for name in _UNUSED_SQUEUE_COLUMNS.split()
    ),
]
QUEUE_LETTERS = {letter: name for letter, name, _ in _SQUEUE_COLUMNS if letter}
QUEUE_NAMES = {name: field for _, name, field in _SQUEUE_COLUMNS}
QUEUE_NAMES |= {
    name: QUEUE_NAMES[source]._replace(title=name.upper().replace("-", "_"))
    for source, names in {
        "gres": ("tres-per-node", "tres-per-job"),
        "submittime": ("accruetime", "eligibletime"),
    }.items()
    for name in names
}
QUEUE_SORT_KEYS: dict[str, Callable[[Row], object]] = {
    "timeused": lambda row: row.elapsed_seconds,
    "timelimit": lambda row: int(row.scheduling.time or sys.maxsize),
    "timeleft": lambda row: max(0, int(row.scheduling.time or sys.maxsize) - row.elapsed_seconds),
    "minmemory": get_requested_memory,
    "nice": lambda row: 1000 - row.scheduling.priority,
}
"""The values by which to sort the fields whose text does not sort correctly."""
ACCOUNTING = {
    field.title.lower(): field
    for field in (
        Field("JobID", format_job_id, -12),
        # Client programs that request JobIDRaw expect an array task as `12_3`.
        Field("JobIDRaw", format_job_id, -12),
        Field("JobName", lambda row: row.name),
        Field("Partition", lambda row: row.queue),
        Field("Account", _make_label_getter("account")),
        Field("Comment", _make_label_getter("comment"), 14),
        Field("User", lambda row: row.job.owner, 9),
        Field("Cluster", lambda row: "farm"),
        Field("QOS", _get_qos),
        Field("State", get_state),
        Field("Reason", get_reason, 22),
        Field("ExitCode", _format_exit_code, 8),
        Field("DerivedExitCode", _format_exit_code, 15),
        *(Field(title, count_allocated_cpus) for title in ("AllocCPUS", "NCPUS")),
        Field("ReqCPUS", lambda row: row.scheduling.cpus),
        *(Field(title, lambda row: 1, 8) for title in ("NNodes", "AllocNodes", "ReqNodes", "NTasks")),
        *(Field(title, _format_tres) for title in ("AllocTRES", "ReqTRES")),
        Field("NodeList", lambda row: row.node or "None assigned", 15),
        Field("Submit", lambda row: format_local_time(row.job.submitted_at), 19),
        Field("Start", lambda row: format_local_time(row.started_at, unknown="Unknown"), 19),
        Field("End", lambda row: format_local_time(row.ended_at, unknown="Unknown"), 19),
        Field("Elapsed", lambda row: format_duration(row.elapsed_seconds)),
        Field("ElapsedRaw", lambda row: row.elapsed_seconds),
        Field("Timelimit", _format_time_limit),
        Field("TotalCPU", _format_cpu_time),
        Field("CPUTime", lambda row: format_duration(row.elapsed_seconds * count_allocated_cpus(row))),
        Field("CPUTimeRAW", lambda row: row.elapsed_seconds * count_allocated_cpus(row)),
        Field("MaxRSS", _format_max_rss),
        Field("ReqMem", lambda row: notation.format_memory(row.scheduling.mem)),
        Field("WorkDir", lambda row: row.get_path("cwd"), 20),
        Field("Constraints", _format_features, 19),
        Field("Eligible", lambda row: format_local_time(row.job.submitted_at), 19),
        Field("Reserved", lambda row: format_duration(_count_pending_seconds(row))),
        Field("Suspended", _make_constant_getter("00:00:00")),
        Field("UID", _make_variable_getter("SLURM_JOB_UID"), 6),
        Field("GID", _make_variable_getter("SLURM_JOB_GID"), 6),
        Field("Group", _get_group_name, 9),
        Field("Priority", lambda row: row.scheduling.priority + 1000),
        Field("MaxRSSNode", lambda row: row.node if _format_max_rss(row) else ""),
        Field(
            "TimelimitRaw",
            lambda row: math.ceil(row.scheduling.time / 60) if row.scheduling.time else "UNLIMITED",
        ),
        *(Field(title, _make_constant_getter("")) for title in _UNUSED_SACCT_COLUMNS.split()),
        *(
            Field(f"TRESUsage{direction}{statistic}", _make_constant_getter(""), 14)
            for direction in ("In", "Out")
            for statistic in ("Ave", "Max", "MaxNode", "MaxTask", "Min", "MinNode", "MinTask", "Tot")
        ),
    )
}
