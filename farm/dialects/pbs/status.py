"""The qstat of TORQUE and PBS Pro."""

import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple
lazy import json

from farm import Client, Selection
from farm.dialects import rows
from farm.dialects.commands import PBS_RELEASE, PBS_VERSION, print_error
from farm.dialects.formatting import CTIME_FORMAT, format_hms, format_local_time, replace_whitespace
from farm.dialects.pbs.ids import SERVER, format_id, parse_id
from farm.dialects.rows import Row
from farm.dialects.site import Site
from farm.dialects.syntax import ParsedOptions, Syntax, UsageError, VerbatimError

SYNTAX = Syntax(
    "permute",
    "-f -F= -D= -t -J -u= -x -H -r -i -a -B -Q/-q --version",
    ignored="-1 -w -n -s -e -E -l -c",
    rejected={"-G -M -R -p -T": "`qstat -f` prints every attribute"},
)
_UNKNOWN_JOB_EXIT_CODE = 153
_ROW_FORMAT = "{:<25} {:<16.16} {:<15} {:>8} {:1} {}"
_WIDE_TITLES = "Username Queue Jobname SessID NDS TSK Memory Time S Time"
_WIDE_ROW_FORMAT = "{:<23} {:<11} {:<8} {:<16.16} {:>6} {:>5} {:>6} {:>9} {:>9} {:1} {:>9}"


class Entry(NamedTuple):
    """A job or a task as PBS lists it. `state` is a single letter."""

    id: str
    state: str
    row: Row


def qstat(parsed: ParsedOptions, client: Client) -> int:
    """List jobs, queues or the server. An unknown id is reported, and the other ids are still listed."""
    if "--version" in parsed:
        print(PBS_VERSION)
        return 0
    site = Site(client)
    if "-B" in parsed or "-Q" in parsed:
        _write_site(site, parsed)
        return 0
    if parsed.get("-F") not in (None, "json", "dsv"):
        raise UsageError("-F takes json or dsv")
    # Only PBS Pro has these options, so they also select its state letters.
    has_history = "-x" in parsed or "-H" in parsed
    states: tuple[str, ...] = rows.ENDED if "-H" in parsed else rows.ALL if has_history else rows.LIVE
    states = rows.RUNNING if "-r" in parsed else rows.PENDING if "-i" in parsed else states
    entries, exit_code = [], 0
    for operand in parsed.operands or [""]:
        if selector := parse_id(operand):
            if selection := rows.try_select(client, selector):
                entries += list_entries(selection, rows.ALL, per_task="-t" in parsed or "." in selector)
            else:
                print_error(f"qstat: Unknown Job Id {operand}")
                exit_code = _UNKNOWN_JOB_EXIT_CODE
            continue
        if (queue := operand.partition("@")[0]) and not site.find_queues(queue):
            raise VerbatimError(f"qstat: Unknown queue {queue}", 170)
        for user in parsed.get_list("-u") or ["all"]:
            selection = client.select(user=user, live=not has_history)
            entries += list_entries(selection, states, per_task="-t" in parsed, queue=queue)
    if "-J" in parsed:
        entries = [entry for entry in entries if entry.row.is_array]
    if has_history or "-F" in parsed:
        entries = list(map(convert_to_pro_state, entries))
    if "-f" in parsed or "-F" in parsed:
        _write_attributes(entries, parsed)
    elif entries:
        (_write_wide if "-a" in parsed or "-u" in parsed else _write_table)(entries)
    return exit_code


def list_entries(
    selection: Selection, states: Collection[str], *, per_task: bool, queue: str = ""
) -> list[Entry]:
    """Return one entry per task, or else one per job, for its most active row."""
    job_rows = [
        row
        for row in rows.list_rows(selection, states, one_per_step=not per_task)
        if not queue or queue in rows.get_queue_names(row.step)
    ]
    if per_task:
        tasks = (task for row in job_rows for task in row.split_by_task())
        return [
            Entry(
                format_id(row.job.job, row.indices[0][0] if row.is_array else None), _format_state(row), row
            )
            for row in tasks
        ]
    by_job: dict[int, Row] = {}
    for row in sorted(
        job_rows, key=lambda row: (row.job.job, row.state == "succeeded", rows.ALL.index(row.state))
    ):
        by_job.setdefault(row.job.job, row)
    return [
        Entry(format_id(job, "" if row.is_array else None), _format_state(row), row)
        for job, row in by_job.items()
    ]


def convert_to_pro_state(entry: Entry) -> Entry:
    """Return `entry` with PBS Pro's state: B for a begun array, X for its finished task, F once finished."""
    is_whole_array, job = "[]" in entry.id, entry.row.job
    if entry.state == "C":
        return entry._replace(
            state="X" if entry.row.is_array and not is_whole_array and not job.final else "F"
        )
    return entry._replace(state="B") if is_whole_array and job.started_at else entry


def _write_attributes(entries: list[Entry], parsed: ParsedOptions) -> None:
    records = {
        entry.id: {key: value for key, value in _iter_attributes(entry) if value is not None}
        for entry in entries
    }
    if parsed.get("-F") == "json":
        print_json("Jobs", records)
        return
    for name, record in records.items():
        if parsed.get("-F") == "dsv":
            delimiter = parsed.get("-D") or "|"
            items = (f"{key}={value}".replace(delimiter, "\\" + delimiter) for key, value in record.items())
            print(f"Job Id: {name}", *items, sep=delimiter)
        else:
            print(f"Job Id: {name}", *(f"    {key} = {value}" for key, value in record.items()), "", sep="\n")


def print_json(section: str, records: Mapping[str, Mapping[str, object]]) -> None:
    """Print PBS Pro's JSON document, in which an attribute `A.B` is the member B of the object A."""
    document: dict[str, Any] = {
        "timestamp": int(time.time()),
        "pbs_version": PBS_RELEASE,
        "pbs_server": SERVER,
    }
    for name, record in records.items():
        nested = document.setdefault(section, {}).setdefault(name, {})
        for key, value in record.items():
            parent, dot, member = key.rpartition(".")
            (nested.setdefault(parent, {}) if dot else nested)[member] = value
    print(json.dumps(document, indent=4))


def _format_state(row: Row) -> str:
    if row.state == "waiting" and not row.step.status.after:
        return "W"
    return {"running": "R", "unknown": "R", "queued": "Q", "waiting": "H", "held": "H"}.get(row.state, "C")


def _format_cpu_time(row: Row) -> str | None:
    return (
        format_hms(row.attempt.cpu_seconds) if row.attempt and row.attempt.cpu_seconds is not None else None
    )


def _write_table(entries: list[Entry]) -> None:
    print(_ROW_FORMAT.format("Job ID", "Name", "User", "Time Use", "S", "Queue"))
    print(*("-" * width for width in (25, 16, 15, 8, 1, 5)))
    for name, state, row in entries:
        print(
            _ROW_FORMAT.format(
                name,
                replace_whitespace(row.name),
                row.job.owner,
                _format_cpu_time(row) or "0",
                state,
                row.queue,
            )
        )


def _write_wide(entries: list[Entry]) -> None:
    print(f"\n{SERVER}: ")
    print(_WIDE_ROW_FORMAT.format(*[""] * 7, "Req'd", "Req'd", "", "Elap"))
    print(_WIDE_ROW_FORMAT.format("Job ID", *_WIDE_TITLES.split()))
    print(*("-" * width for width in (23, 11, 8, 16, 6, 5, 6, 9, 9, 1, 9)))
    for name, state, row in entries:
        scheduling = row.scheduling
        requested = (
            scheduling.cpus,
            _format_memory(row) or "--",
            format_hms(scheduling.time) if scheduling.time else "--",
        )
        elapsed = format_hms(row.elapsed_seconds) if row.started_at else "--"
        print(
            _WIDE_ROW_FORMAT.format(
                name,
                row.job.owner,
                row.queue,
                replace_whitespace(row.name),
                "--",
                1,
                *requested,
                state,
                elapsed,
            )
        )


def _format_memory(row: Row) -> str | None:
    return f"{-(-row.scheduling.mem // 2**20)}mb" if row.scheduling.mem else None


def _iter_attributes(entry: Entry) -> Iterator[tuple[str, object]]:
    row, attempt = entry.row, entry.row.attempt
    yield "Job_Name", row.name
    yield "Job_Owner", row.job.owner
    yield "resources_used.cput", _format_cpu_time(row)
    yield "resources_used.mem", attempt and attempt.max_rss_bytes and f"{attempt.max_rss_bytes // 1024}kb"
    yield "resources_used.walltime", attempt and format_hms(row.elapsed_seconds)
    yield "job_state", entry.state
    yield "queue", row.queue
    yield "server", SERVER
    yield "ctime", format_local_time(row.job.submitted_at, CTIME_FORMAT)
    yield "Account_Name", row.job.labels.get("account")
    yield "Rerunable", str(row.scheduling.rerun)
    yield "Error_Path", row.get_path("stderr") or None
    yield "exec_host", attempt and f"{attempt.node}/0"
    yield "Output_Path", row.get_path("stdout") or None
    yield "Priority", row.scheduling.priority
    yield "Resource_List.mem", _format_memory(row)
    yield "Resource_List.ncpus", row.scheduling.cpus
    yield "Resource_List.ngpus", row.scheduling.gpus or None
    yield "Resource_List.cput", row.scheduling.cpu_time and format_hms(row.scheduling.cpu_time)
    yield "Resource_List.nodect", 1
    yield "Resource_List.walltime", row.scheduling.time and format_hms(row.scheduling.time)
    yield from (
        (key, format_local_time(row.started_at, CTIME_FORMAT) or None) for key in ("start_time", "stime")
    )
    if attempt and row.state not in rows.LIVE:
        # TORQUE and PBS Pro capitalize this attribute differently.
        status = 256 + attempt.signal if attempt.signal else attempt.exit_code
        # A task that failed to start has neither. Clients wait until they see a status.
        status = -1 if status is None else status
        yield from (("exit_status", status), ("Exit_status", status))


def _write_site(site: Site, parsed: ParsedOptions) -> None:
    queues = site.queues
    if "-B" in parsed:
        print(f"Server: {SERVER}\n    server_state = Active\n    default_queue = all\n")
    elif "-f" in parsed:
        for queue in queues:
            print(f"Queue: {queue}\n    queue_type = Execution\n    enabled = True\n    started = True\n")
    else:
        print("Queue            Ena Str Type", "---------------- --- --- ----", sep="\n")
        for queue in queues:
            print(f"{queue:<16} yes yes Exec")
