"""Grid Engine's qstat."""

import re
from collections.abc import Iterator
from contextlib import suppress
lazy from xml.etree import ElementTree

from farm import Client
from farm.dialects import rows
from farm.dialects.commands import print_error
from farm.dialects.formatting import CTIME_FORMAT, format_local_time, format_task_ranges, replace_whitespace
from farm.dialects.gridengine.resources import ARCH
from farm.dialects.rows import Row
from farm.dialects.site import Site
from farm.dialects.syntax import ParsedOptions, Syntax, UsageError, VerbatimError
from farm.errors import PermissionDeniedError
from farm.model.units import format_exact_size

SYNTAX = Syntax("words", "-f -j= -xml -u= -s= -g= -q= -r", ignored="-ne -t")
SEPARATOR = "=" * 62
_HEADER = (
    "job-ID  prior   name       user         state submit/start at     "
    "queue                          slots ja-task-ID "
)
_STATES_BY_LETTER = {
    "r": rows.RUNNING,
    "p": rows.PENDING,
    "h": ("held", "waiting"),
    "s": (),
    "z": rows.ENDED,
    "a": rows.LIVE,
}
type _XmlContent = list[tuple[str, object]]
"""An XML element's children as (tag, content) pairs, and its attributes as ("@name", value) pairs."""


def format_queue_name(name: str) -> str:
    """Return Grid Engine's name for a queue."""
    return "all.q" if name == "all" else name


def format_state(row: Row) -> str:
    """Return the state code of `row`. Only codes that all client programs recognize are used."""
    if row.state in rows.RUNNING:
        return "dr" if row.job.state == "cancelling" else "r"
    if row.state not in rows.PENDING:
        return "z"
    is_held = row.state == "held" or (row.state == "waiting" and row.step.status.after)
    return "Eqw" if row.in_error else "hqw" if is_held else "qw"


def qstat(parsed: ParsedOptions, client: Client) -> int:
    """List jobs."""
    if parsed.operands:
        raise UsageError(f'invalid option argument "{parsed.operands[0]}"; for one job use -j')
    if "-j" in parsed:
        return _write_details(client, parsed.get_list("-j"), as_xml="-xml" in parsed)
    if parsed.get("-g") == "c":
        return _write_queue_summary(Site(client))
    letters = re.sub("h[uosdja]", "h", parsed.get("-s") or "a")
    if not set(letters) <= _STATES_BY_LETTER.keys():
        raise UsageError(f"-s takes the letters {', '.join(_STATES_BY_LETTER)}; for pending jobs use -s p")
    states = {state for letter in letters for state in _STATES_BY_LETTER[letter]}
    job_rows = [
        row
        for user in dict.fromkeys(parsed.get_list("-u") or [client.owner])
        for row in rows.list_rows(client.select(user=user, live="z" not in letters), states)
    ]
    site = Site(client)
    if patterns := [item.partition("@")[0] for item in parsed.get_list("-q")]:
        if not (queues := {name for pattern in patterns for name in site.find_queues(pattern)}):
            raise VerbatimError(f'qstat: unknown queue "{patterns[0]}"')
        queue_names = queues | {f"{name}.q" for name in queues}
        job_rows = [row for row in job_rows if not queue_names.isdisjoint(rows.get_queue_names(row.step))]
    if parsed.get("-g") == "d":
        job_rows = [task_row for row in job_rows for task_row in row.split_by_task()]
    job_rows.sort(key=lambda row: row.state not in rows.RUNNING)
    if "-xml" in parsed:
        _write_xml("job_info", _build_job_info(job_rows))
    elif "-f" in parsed:
        _write_by_node(job_rows, site, with_resources="-r" in parsed)
    elif job_rows:
        print(_HEADER, "-" * len(_HEADER), sep="\n")
        with_resources = "-r" in parsed
        print(
            "\n".join(
                _format_line(row, f"{_format_queue_instance(row):<30} ", with_resources=with_resources)
                for row in job_rows
            )
        )
    return 0


def _format_queue_instance(row: Row) -> str:
    return (
        f"{replace_whitespace(format_queue_name(row.queue))}@{row.node}" if row.state in rows.RUNNING else ""
    )


def _format_priority(row: Row) -> str:
    return f"{(row.scheduling.priority + 1000) / 2000:7.5f}"


def _format_line(row: Row, queue: str, *, with_resources: bool) -> str:
    timestamp = format_local_time(row.started_at or row.job.submitted_at, "%m/%d/%Y %H:%M:%S")
    tasks = format_task_ranges(row.indices) if row.is_array else " " * 7
    line = (
        f"{row.job.job:7} {_format_priority(row)} {replace_whitespace(row.name):<10.10} "
        f"{replace_whitespace(row.job.owner):<12} "
        f"{format_state(row):<5} {timestamp} {queue}{row.scheduling.cpus:5} {tasks}"
    )
    details = f"\n       Full jobname:     {row.name}\n       Hard Resources:   {_format_resources(row)}"
    return line + details * with_resources


def _write_by_node(job_rows: list[Row], site: Site, *, with_resources: bool) -> None:
    print("queuename                      qtype resv/used/tot. load_avg arch          states")
    for node in site.nodes:
        flag = {"up": "", "drained": "d", "stopping": "d"}.get(node.state, "au")
        print("-" * 81)
        slots = f"0/{node.used_slots}/{node.slots}"
        print(f"{'all.q@' + node.name:<30} BIP   {slots:<14} -NA-     {ARCH:<13} {flag}")
        for row in job_rows:
            if row.state in rows.RUNNING and row.node == node.name:
                print(_format_line(row, "", with_resources=with_resources))
    if pending := [row for row in job_rows if row.state not in rows.RUNNING]:
        print("", "#" * 76, " - PENDING JOBS" * 5, "#" * 76, sep="\n")
        for row in pending:
            print(_format_line(row, "", with_resources=with_resources))


def _write_queue_summary(site: Site) -> int:
    print(
        "CLUSTER QUEUE                   CQLOAD   USED    RES  AVAIL  TOTAL aoACDS  cdsuE  ",
        "-" * 80,
        sep="\n",
    )
    for queue, nodes in site.queue_nodes.items():
        used, total = sum(node.used_slots for node in nodes), sum(node.slots for node in nodes)
        free = sum(node.slots - node.used_slots for node in nodes if node.state == "up")
        counts = "".join(f"{count:7}" for count in (used, 0, free, total, 0, total - used - free))
        print(f"{format_queue_name(queue):<30}    -NA-{counts}")
    return 0


def _write_xml(tag: str, content: _XmlContent) -> None:

    def build_element(name: str, content: object) -> ElementTree.Element:
        element = ElementTree.Element(name)
        if not isinstance(content, list):
            element.text = str(content)
            return element
        for key, value in content:
            if key.startswith("@"):
                element.set(key[1:], value)
            else:
                element.append(build_element(key, value))
        return element

    ElementTree.indent(root := build_element(tag, content))
    print(
        "<?xml version='1.0'?>", ElementTree.tostring(root, "unicode", short_empty_elements=False), sep="\n"
    )


def _build_job_info(job_rows: list[Row]) -> _XmlContent:
    lists: dict[bool, _XmlContent] = {True: [], False: []}
    for row in job_rows:
        running = row.state in rows.RUNNING
        fields = {
            "JB_job_number": row.job.job,
            "JAT_prio": _format_priority(row),
            "JB_name": row.name,
            "JB_owner": row.job.owner,
            "state": format_state(row),
            "JAT_start_time" if running else "JB_submission_time": format_local_time(
                row.started_at or row.job.submitted_at
            ),
            "queue_name": _format_queue_instance(row),
            "slots": row.scheduling.cpus,
        }
        fields |= {"tasks": format_task_ranges(row.indices)} if row.is_array else {}
        state = "running" if running else "pending"
        lists[running].append(("job_list", [("@state", state), *fields.items()]))
    return [("queue_info", lists[True]), ("job_info", lists[False])]


def _write_details(client: Client, targets: list[str], *, as_xml: bool) -> int:
    jobs: dict[int, list[Row]] = {}
    for target in targets:
        for selection in rows.select_by_id_or_name(client, target, "all", live=True):
            if job_rows := list(rows.list_rows(selection)):
                jobs[job_rows[0].job.job] = job_rows
    if not jobs and not as_xml:
        print_error("Following jobs do not exist: \n" + ", ".join(targets))
        return 1
    if not jobs:
        _write_xml("unknown_jobs", [("element", [("ST_name", target)]) for target in targets])
        return 0
    elements: _XmlContent = []
    for job_id, job_rows in jobs.items():
        job = job_rows[0].job
        if as_xml:
            fields = {"JB_job_number": job_id, "JB_job_name": job_rows[0].name, "JB_owner": job.owner}
            fields |= {
                "JB_submission_time": int(job.submitted_at.timestamp()),
                "JB_cwd": job_rows[0].get_path("cwd"),
            }
            elements.append(("element", list(fields.items())))
            continue
        print(SEPARATOR)
        for key, value in _iter_attributes(job_rows, client):
            if value:
                print(f"{key + ':':<27} {value}")
    if as_xml:
        _write_xml("detailed_job_info", [("djob_info", elements)])
    return 0


def _format_resources(row: Row) -> str:
    scheduling = row.scheduling
    requested = {
        "h_rt": int(scheduling.time or 0),
        "mem_free": scheduling.required_mem and format_exact_size(scheduling.required_mem),
        "gpu": scheduling.gpus,
    }
    return ",".join(f"{name}={value}" for name, value in (requested | scheduling.resources).items() if value)


def _iter_attributes(job_rows: list[Row], client: Client) -> Iterator[tuple[str, object]]:
    row = job_rows[0]
    job, launch, after = row.job, row.step.details.launch, row.step.status.after
    yield "job_number", job.job
    yield "submission_time", format_local_time(job.submitted_at, CTIME_FORMAT)
    yield "owner", job.owner
    for name in ("home", "shell", "workdir", "host"):
        yield f"sge_o_{name}", launch.env.get(f"SGE_O_{name.upper()}")
    yield "account", job.labels.get("account", "sge")
    yield "cwd", row.get_path("cwd")
    yield "merge", launch.merge_stderr and "y"
    yield "hard resource_list", _format_resources(row)
    yield "notify", "TRUE" if row.scheduling.stop_signal else "FALSE"
    yield "job_name", row.name
    yield "stdout_path_list", launch.stdout and f"NONE:NONE:{row.get_path('stdout')}"
    yield "stderr_path_list", launch.stderr and f"NONE:NONE:{row.get_path('stderr')}"
    yield "hard_queue_list", row.queue != "all" and row.queue
    yield "job_args", launch.script_digest and ",".join(launch.command)
    yield "script_file", launch.env.get("JOB_SCRIPT") or launch.script_name
    yield "parallel environment", "pe" in job.labels and f"{job.labels['pe']} range: {row.scheduling.cpus}"
    for key, per_task in (("jid_predecessor_list", False), ("ja_ad_predecessor_list", True)):
        yield (
            key,
            ",".join(
                upstream.partition(":")[0] for option, upstream in after if ("each" in option) == per_task
            ),
        )
    yield "job-array tasks", job.labels.get("tasks") or row.step.array
    yield "maximum concurrency", row.scheduling.max_running
    for task_row in job_rows:
        if task_row.in_error:
            yield f"error reason {task_row.indices[0][0]:10}", task_row.attempts[-1].message
    if any(task_row.state in rows.PENDING for task_row in job_rows):
        with suppress(PermissionDeniedError):
            yield "scheduling info", " ".join(line.strip() for line in client.job(job.job).why())
