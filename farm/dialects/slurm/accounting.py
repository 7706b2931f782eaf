"""Slurm's sacct."""

import os
import re
from datetime import UTC, datetime, timedelta

from farm import Client
from farm.dialects import rows
from farm.dialects.rows import Row
from farm.dialects.slurm import fields, notation
from farm.dialects.slurm.columns import ACCOUNTING, Field
from farm.dialects.slurm.status import filter_rows, list_user_rows, select_ids
from farm.dialects.syntax import ParsedOptions, Syntax, UsageError
from farm.errors import InputError
from farm.model.values import quote_value

SACCT = Syntax(
    "permute",
    "--jobs/-j= --user/-u/--uid= --allusers/-a --name= --partition/-r= --state/-s= --nodelist/-N= "
    "--account/-A/--accounts= --starttime/-S= --endtime/-E= --format/-o/--fields= --brief/-b --noheader/-n "
    "--parsable/-p --parsable2/-P --delimiter= --allocations/-X --duplicates/-D --array --units= --noconvert "
    "--qos/-q= --long/-l --helpformat/-e",
    ignored="--clusters/-M= --allclusters/-L --local --federation --verbose/-v --use-local-uid "
    "--whole-hetjob=? --completion/-c",
    rejected={
        "--associations/-x= --constraints/-C= --flags/-F= --gid/-g/--group= --nnodes/-i= --ncpus/-I= "
        "--reason/-R= --timelimit-max/-K= --timelimit-min/-k= --wckeys/-W= --truncate/-T --file/-f=": (
            "filter the output of `sacct --parsable2`"
        ),
        "--batch-script/-B --env-vars --json --yaml": "use `farm show`, or `farm tasks --json`",
    },
)
_FORMATS = {
    None: "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode",
    "--brief": "JobID,State,ExitCode",
    "--long": "JobID,JobIDRaw,JobName,Partition,MaxRSS,MaxRSSNode,NTasks,AllocCPUS,Elapsed,State,ExitCode,"
    "ReqMem,ReqTRES,AllocTRES",
}
_SIZE_COLUMNS = ("MaxRSS", "ReqMem", "ReqTRES", "AllocTRES")
_UNITS = "KMGTP"
_SECOND = timedelta(seconds=1)


def sacct(args: list[str]) -> int:
    """List finished and unfinished jobs."""
    parsed, client = SACCT.parse(args), Client()
    if parsed.operands:
        raise UsageError(f"Unknown arguments: {' '.join(parsed.operands)}")
    if "--helpformat" in parsed:
        print(*sorted(field.title for field in ACCOUNTING.values()), sep="\n")
        return 0
    columns = [_convert_units(field, parsed) for field in _parse_columns(parsed)]
    start, end = _parse_window(parsed)
    users = [] if "--allusers" in parsed else parsed.get_list("--user")
    if requested := notation.split_ids(parsed.get_all("--jobs")):
        # Skip ids such as `12.0`, because srun steps have no accounting records.
        selection = select_ids(
            client, [text.removesuffix(".batch") for text in requested if not re.search(r"\.\d", text)]
        )
        candidate_rows = rows.list_rows(selection, rows.ALL) if selection else iter(())
        candidate_rows = (row for row in candidate_rows if not users or row.job.owner in users)
    else:
        users = ["all"] if "--allusers" in parsed else users or [client.owner]
        candidate_rows = list_user_rows(client, users, parsed.get_list("--name"), start)
    if "--duplicates" in parsed:
        candidate_rows = (attempt_row for row in candidate_rows for attempt_row in row.expand_attempts())
    states = fields.parse_states(parsed.get_list("--state"))
    job_rows = [
        row for row in filter_rows(candidate_rows, parsed, ()) if _is_in_window(row, states, start, end)
    ]
    if "--array" in parsed:
        job_rows = [task_row for row in job_rows for task_row in row.split_by_task()]
    job_rows.sort(key=lambda row: (row.job.job, row.indices[0][0]))
    table = [] if "--noheader" in parsed else [[column.title for column in columns]]
    for row in job_rows:
        table.append([str(column.get_value(row)) for column in columns])
        if row.attempt and "--allocations" not in parsed:
            step = dict.fromkeys(("JobID", "JobIDRaw"), f"{fields.format_job_id(row)}.batch")
            step |= {"JobName": "batch", "Partition": "", "User": ""}
            table.append(
                [step.get(column.title, cell) for column, cell in zip(columns, table[-1], strict=True)]
            )
    _write_table(table, columns, parsed)
    return 0


def _parse_window(parsed: ParsedOptions) -> tuple[datetime, datetime]:
    """Return the start and the exclusive end of the time window. The defaults are those of Slurm."""
    start, end = (
        _parse_time(text) if text else None for text in map(parsed.get, ("--starttime", "--endtime"))
    )
    now = datetime.now(UTC)
    end = end or (start if start and "--state" in parsed else now)
    if start is None and "--jobs" in parsed:
        start = datetime.fromtimestamp(0, UTC)
    start = start or (now if "--state" in parsed else notation.parse_timestamp("today"))
    return start, end + _SECOND


def _is_in_window(row: Row, states: set[str], start: datetime, end: datetime) -> bool:
    """Return True if the row was in one of `states`, or in any if there is none, during the window."""

    def overlaps_period(since: datetime | None, until: datetime | None) -> bool:
        return since is not None and since < end and (until is None or until >= start)

    if not states:
        return overlaps_period(row.job.submitted_at, row.ended_at)
    if "PENDING" in states and overlaps_period(row.job.submitted_at, row.started_at or row.ended_at):
        return True
    if "RUNNING" in states and overlaps_period(row.started_at, row.ended_at):
        return True
    return fields.get_state(row) in states and overlaps_period(
        row.ended_at or row.job.submitted_at, row.ended_at
    )


def _parse_time(text: str) -> datetime:
    """Parse a timestamp for sacct, where a missing date means today and a missing year means this year."""
    text, now = notation.NAMED_TIMES.get(text, text), datetime.now()
    if match := re.fullmatch(r"([0-9]{1,2})((?::[0-9]{2}){1,2}) ?([AP]M)?", text, re.IGNORECASE):
        hour = int(match[1]) % 12 + 12 * (match[3].upper() == "PM") if match[3] else int(match[1])
        text = f"{now:%Y-%m-%d}T{hour:02}{match[2]}"
    elif match := re.fullmatch(r"([0-9]{2})([./]?)([0-9]{2})(?:\2([0-9]{2}))?(?:-([0-9]{2}:[0-9:]+))?", text):
        year = 2000 + int(match[4]) if match[4] else now.year
        text = f"{year}-{match[1]}-{match[3]}T{match[5] or '00:00'}"
    return notation.parse_timestamp(text)


def _convert_units(field: Field, parsed: ParsedOptions) -> Field:
    """Return `field` with its sizes in the unit that `--units` or `--noconvert` selects."""
    if field.title not in _SIZE_COLUMNS or not ("--units" in parsed or "--noconvert" in parsed):
        return field
    unit = (parsed.get("--units") or ("K" if field.title == "MaxRSS" else "M")).upper()
    if len(unit) != 1 or unit not in _UNITS:
        raise InputError(f"--units {quote_value(unit)} is not one of {_UNITS}")

    def convert_size(match: re.Match[str]) -> str:
        amount = int(match[1]) * 1024.0 ** (_UNITS.index(match[2]) - _UNITS.index(unit))
        return f"{amount:.{0 if amount.is_integer() else 2}f}{unit}"

    return field._replace(
        get_value=lambda row: re.sub(f"([0-9]+)([{_UNITS}])", convert_size, str(field.get_value(row)))
    )


def _parse_columns(parsed: ParsedOptions) -> list[Field]:
    default = _FORMATS[parsed.get_last_of("--brief", "--long")[0]]
    if not ("--brief" in parsed or "--long" in parsed):
        default = os.environ.get("SACCT_FORMAT") or default
    columns: list[Field] = []
    for name, _, width in (
        item.strip().partition("%") for item in parsed.get_list("--format") or default.split(",")
    ):
        if name.upper() == "ALL":
            columns += ACCOUNTING.values()
            continue
        candidates = [key for key in ACCOUNTING if key.startswith(name.lower())]
        if not candidates or not re.fullmatch(r"(-?[0-9]{1,4})?", width):
            raise InputError(f'Invalid field requested: "{name}"')
        field = ACCOUNTING.get(name.lower(), ACCOUNTING[candidates[0]])
        columns.append(field._replace(width=int(width or 0) or field.width))
    return columns


def _write_table(table: list[list[str]], columns: list[Field], parsed: ParsedOptions) -> None:
    delimiter = parsed.get("--delimiter") or "|"
    if style := parsed.get_last_of("--parsable", "--parsable2")[0]:
        for cells in table:
            print(delimiter.join(cells) + delimiter * (style == "--parsable"))
        return
    if "--noheader" not in parsed:
        table.insert(1, ["-" * abs(column.width) for column in columns])
    for cells in table:
        print(
            "".join(_fit_cell(cell, column.width) + " " for cell, column in zip(cells, columns, strict=True))
        )


def _fit_cell(text: str, width: int) -> str:
    if len(text) > abs(width):
        return text[: abs(width) - 1] + "+"
    return text.rjust(width) if width > 0 else text.ljust(-width)
