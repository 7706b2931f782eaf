"""Grid Engine's qacct."""

from collections.abc import Iterator

from farm import Client
from farm.dialects import rows
from farm.dialects.formatting import CTIME_FORMAT, format_local_time
from farm.dialects.gridengine.status import SEPARATOR, format_queue_name
from farm.dialects.rows import Row
from farm.dialects.syntax import Syntax, UsageError, VerbatimError
from farm.model.records import Attempt

SYNTAX = Syntax("words", "-j= -t= -o=", rejected={"-b= -e= -d= -h= -q= -P= -A=": "`farm usage` gives totals"})
_LIMIT_EXCEEDED = "37  : qmaster enforced h_rt, h_cpu, or h_vmem limit"
_FAILURE_CODES = {
    "timeout": _LIMIT_EXCEEDED,
    "memory": _LIMIT_EXCEEDED,
    "signal": "100 : assumedly after job",
    "launch": "1   : assumedly before job",
    "lost": "19  : before writing exit_status",
}


def qacct(args: list[str]) -> int:
    """Print an accounting record for each finished attempt."""
    parsed = SYNTAX.parse([*args, "*"] if args[-1:] == ["-j"] else args)
    if (target := parsed.get("-j")) is None or parsed.operands:
        raise UsageError("give -j and a job id or name; `farm usage` gives totals")
    tasks = f".{parsed.get('-t')}" if "-t" in parsed else ""
    record_count = 0
    for selection in rows.select_by_id_or_name(Client(), target, parsed.get("-o") or "all", suffix=tasks):
        steps = {step.status.name: step for step in rows.list_steps(selection)}
        for task in selection.tasks():
            row = Row(steps[task.step], task.state, (range(task.index, task.index + 1),))
            for attempt in task.attempts:
                if attempt.state not in rows.RUNNING:
                    record_count += 1
                    lines = (f"{key:<12} {value}" for key, value in _iter_attributes(row, attempt))
                    print(SEPARATOR, *lines, sep="\n")
    if not record_count:
        raise VerbatimError(f"error: job {'id' if target.isdecimal() else 'name'} {target} not found")
    return 0


def _format_failure(row: Row, attempt: Attempt) -> str:
    if attempt.state == "requeued":
        is_held = attempt.exit_code in row.scheduling.hold_codes
        return "30  : application error returned" if is_held else "25  : rescheduling"
    return (
        _FAILURE_CODES["signal"]
        if attempt.state == "cancelled"
        else _FAILURE_CODES.get(attempt.reason or "", "0")
    )


def _format_optional(value: float | None, template: str) -> str:
    return "unknown" if value is None else template.format(value)


def _iter_attributes(row: Row, attempt: Attempt) -> Iterator[tuple[str, object]]:
    job, max_rss = row.job, attempt.max_rss_bytes
    status = 128 + attempt.signal if attempt.signal else attempt.exit_code
    yield "qname", format_queue_name(row.queue)
    yield "hostname", attempt.node
    yield "owner", job.owner
    yield "project", job.labels.get("project", "NONE")
    yield "jobname", row.name
    yield "jobnumber", job.job
    yield "taskid", row.indices[0][0] if row.is_array else "undefined"
    yield "account", job.labels.get("account", "sge")
    yield "priority", row.scheduling.priority
    yield "qsub_time", format_local_time(job.submitted_at, CTIME_FORMAT)
    yield "start_time", format_local_time(attempt.started_at, CTIME_FORMAT, "-/-")
    yield "end_time", format_local_time(attempt.ended_at, CTIME_FORMAT, "-/-")
    yield "granted_pe", job.labels.get("pe", "NONE")
    yield "slots", attempt.cpus
    yield "failed", _format_failure(row, attempt)
    yield "exit_status", _format_optional(status, "{}")
    yield "ru_wallclock", _format_optional(attempt.seconds, "{:.0f}s")
    yield "ru_maxrss", _format_optional(max_rss and max_rss / 1024, "{:.0f}KB")
    yield "cpu", _format_optional(attempt.cpu_seconds, "{:.3f}s")
    yield "maxvmem", _format_optional(max_rss and max_rss / 2**20, "{:.3f}MB")
