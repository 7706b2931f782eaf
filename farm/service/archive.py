"""Handlers of `farm.protocol.archive`."""

import json
from collections.abc import Iterator, Sequence
from itertools import batched, groupby
from operator import attrgetter

from farm.errors import FarmError
from farm.model.records import to_json_value
from farm.protocol.archive import ExportJobs, PurgedJobs, PurgeJobs
from farm.protocol.query import TaskQuery
from farm.service.accounting import summarize_jobs
from farm.service.audit import record_action
from farm.service.dispatch import Access, Principal, handles
from farm.service.selection_reader import StepSelection, prefetch_pages, read_selected_steps
from farm.store import head, jobs, tasks
from farm.store.compaction import compact_files
from farm.store.connection import StoreConnection

_RESULTS_PER_READ = 250
_COMMAND_FIELDS = ("command", "shell", "script_name")


def _read_records(connection: StoreConnection, steps: Sequence[StepSelection]) -> Iterator[dict[str, object]]:
    """Yield the export record of the job that `steps` belong to, then those of its tasks."""
    job = steps[0].job
    commands = {
        step.detail.name: {name: getattr(step.detail.launch, name) for name in _COMMAND_FIELDS}
        for step in steps
    }
    hooks = tasks.read_hook_attempts(connection, job.status.job) if job.hooks else []
    yield {"record": "job", **to_json_value(job.status), "commands": commands, "hooks": hooks}
    for step in steps:
        for batch in batched(step.read_tasks(), _RESULTS_PER_READ, strict=False):
            results = tasks.read_results(connection, step.step.id, [task.ordinal for task in batch])
            for task, result in zip(batch, results, strict=True):
                text = result and result.decode(errors="surrogateescape")
                yield {"record": "task", **to_json_value(task), "result": text}


@handles(ExportJobs, Access.OWNER)
def export_jobs(connection: StoreConnection, principal: Principal, request: ExportJobs) -> Iterator[bytes]:
    encode = json.JSONEncoder(default=to_json_value).encode
    selections = prefetch_pages(read_selected_steps(connection, TaskQuery.from_job_ids(request.job_ids)))
    for _, steps in groupby(selections, attrgetter("job.status.job")):
        for record in _read_records(connection, list(steps)):
            yield f"{encode(record)}\n".encode()


@handles(PurgeJobs, Access.OWNER)
def purge_jobs(connection: StoreConnection, principal: Principal, request: PurgeJobs) -> PurgedJobs:
    job_ids = list(request.end_times)
    if request.dry_run:
        return PurgedJobs(jobs.purge_jobs(connection, job_ids, dry_run=True))
    if job_ids:
        owners = {job.status.job: job.status.owner for job in jobs.read_jobs(connection, job_ids)}
        usage = summarize_jobs(connection, job_ids)
        jobs.purge_jobs(connection, job_ids, ended=list(request.end_times.values()), usage=usage)
        # The script's reply is incomplete if a call was repeated after a lost reply.
        job_ids = jobs.find_missing_jobs(connection, job_ids)
        purged_owners = {job_id: owners[job_id] for job_id in job_ids if job_id in owners}
        record_action(connection, principal, "purge", owners=purged_owners)
    head.request_log_deletion(connection)
    # This runs even if no job matched, so that repeating an interrupted purge completes it.
    try:
        compact_files(connection)
    except FarmError as error:
        return PurgedJobs(job_ids, str(error))
    return PurgedJobs(job_ids)
