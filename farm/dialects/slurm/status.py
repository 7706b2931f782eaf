"""squeue, and the job selection that it shares with sacct."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial

from farm import Client, Selection
from farm.dialects import rows
from farm.dialects.rows import Row
from farm.dialects.slurm import fields, notation
from farm.dialects.slurm.columns import QUEUE_LETTERS, QUEUE_NAMES, QUEUE_SORT_KEYS
from farm.dialects.slurm.formats import RowFormat, sort_rows
from farm.dialects.syntax import ParsedOptions, Syntax, VerbatimError
from farm.errors import InputError
from farm.model.hosts import expand_hosts
from farm.protocol.listings import StepInfo

SQUEUE = Syntax(
    "permute",
    "--jobs/-j= --user/-u= --me --name/-n= --partition/-p= --states/-t= --nodelist/-w= --account/-A= "
    "--format/-o= --Format/-O= --noheader/-h --long/-l --array/-r --sort/-S= --start --qos/-q= "
    "--licenses/-L=",
    ignored="--all/-a --clusters/-M= --only-job-state --noconvert --local --federation --sibling --hide "
    "--array-unique --priority/-P --verbose/-v",
    rejected={
        "--iterate/-i=": "use `watch squeue`",
        "--steps/-s=?": "farm does not record the steps of srun",
        "--reservation/-R=": "select jobs with --partition",
        "--json --yaml": "use `farm status --json`",
    },
)
INVALID_ID = "slurm_load_jobs error: Invalid job id specified"
MIN_JOB_AGE = 300
"""The number of seconds for which squeue can list a finished job."""
_DEFAULT_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_START_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_LONG_FORMAT = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"


def select_ids(client: Client, ids: list[str]) -> Selection | None:
    """Return a selection for those of `ids` that exist, or None if none does."""
    selectors = []
    for text in ids:
        if not (selector := notation.parse_id(text)):
            raise InputError(f"Invalid job id: {text}")
        selectors.append(selector)
    return rows.select_existing(client, selectors)


def make_step_filter(parsed: ParsedOptions, names: Collection[str]) -> Callable[[StepInfo], bool]:
    """Return a predicate for the name, partition and account filters that Slurm's commands share."""
    queues, accounts = (set(parsed.get_list(option)) for option in ("--partition", "--account"))
    return lambda step: (
        (not names or step.job.name in names)
        and (not accounts or step.job.labels.get("account") in accounts)
        and (not queues or not queues.isdisjoint(rows.get_queue_names(step)))
    )


def filter_rows(job_rows: Iterable[Row], parsed: ParsedOptions, states: Collection[str]) -> Iterator[Row]:
    """Yield the rows that match the filter options and, unless it is empty, `states`."""
    matches_step, nodes = (
        make_step_filter(parsed, parsed.get_list("--name")),
        set(expand_hosts(parsed.get_all("--nodelist"))),
    )
    qos_names, licenses = parsed.get_list("--qos"), set(parsed.get_list("--licenses"))
    for row in job_rows:
        if (
            matches_step(row.step)
            and (not qos_names or _get_cell(row, "qos") in qos_names)
            and (not licenses or not licenses.isdisjoint(row.scheduling.resources))
            and (not nodes or row.node in nodes)
            and (not states or fields.get_state(row) in states)
        ):
            yield row


def list_user_rows(
    client: Client, users: list[str], names: list[str], since: datetime | None
) -> Iterator[Row]:
    """Yield the unfinished rows of `users` or, with `since`, all rows of jobs not finished before it."""
    for user in dict.fromkeys(users):
        selection = client.find_jobs(user, names, live=since is None, since=since)
        yield from rows.list_rows(selection, rows.ALL if since else rows.LIVE, ended_since=since)


def squeue(args: list[str]) -> int:
    """List jobs."""
    parsed, client = SQUEUE.parse(args), Client()
    default_format = (
        _START_FORMAT if "--start" in parsed else _LONG_FORMAT if "--long" in parsed else _DEFAULT_FORMAT
    )
    titles = {name: field.title for name, field in QUEUE_NAMES.items()}
    row_format = RowFormat(parsed, default_format, QUEUE_LETTERS, titles)
    states = fields.parse_states(parsed.get_list("--states") or ["PENDING"] * ("--start" in parsed))
    include_finished = not states.isdisjoint(fields.FINISHED_STATES)
    users = [client.owner] if "--me" in parsed else parsed.get_list("--user")
    if ids := notation.split_ids(parsed.get_all("--jobs") + parsed.operands):
        if not (selection := select_ids(client, ids)) and len(ids) == 1:
            raise VerbatimError(INVALID_ID)
        candidate_rows = (
            rows.list_rows(selection, rows.ALL if include_finished else rows.LIVE) if selection else iter(())
        )
        candidate_rows = (row for row in candidate_rows if not users or row.job.owner in users)
    else:
        since = datetime.now(UTC) - timedelta(seconds=MIN_JOB_AGE) if include_finished else None
        candidate_rows = list_user_rows(client, users or ["all"], parsed.get_list("--name"), since)
    job_rows = sorted(
        filter_rows(candidate_rows, parsed, states), key=lambda row: row.state not in rows.PENDING
    )
    if "--array" in parsed:
        job_rows = [task_row for row in job_rows for task_row in row.split_by_task()]
    sort_rows(job_rows, parsed, QUEUE_LETTERS, _get_sort_key)
    if "--noheader" not in parsed:
        print(f"{time.ctime()}\n" * ("--long" in parsed) + row_format.format_header())
    for row in job_rows:
        print(row_format.format_row(partial(_get_cell, row)))
    return 0


def _get_cell(row: Row, name: str) -> object:
    return QUEUE_NAMES[name].get_value(row)


def _get_sort_key(row: Row, name: str) -> object:
    return QUEUE_SORT_KEYS.get(name, QUEUE_NAMES[name].get_value)(row)
