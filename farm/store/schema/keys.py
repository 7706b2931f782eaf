"""Every key in the store, and the type of the records in it."""

from collections.abc import Callable
from typing import NamedTuple

from farm.store.schema import records


class KeyKind(NamedTuple):
    """A family of keys."""

    redis_type: str
    description: str
    select_type: Callable[[str], object | None] | None = None
    """Returns the type of the packed value in a hash field or list item, or None if it is not a record."""


def _select_job_type(field: str) -> object:
    return {"job": records.JobRecord, "metadata": records.JobMetadata}.get(field, records.StepRecord)


def _select_operation_type(field: str) -> object | None:
    if field == "operation":
        return records.OperationRecord
    return records.OperationPart if field.isdigit() else None


_META_TYPES: dict[str, object] = {"state": records.FarmRecord, "node_groups": records.LuaMap[list[str]]}

KEYS = {
    "meta": KeyKind("hash", "the format, the farm record and the configuration", _META_TYPES.get),
    "full": KeyKind("string", "why submissions are refused while the disk is nearly full"),
    "leader": KeyKind("string", "the instance of the server that runs the background loop"),
    "head": KeyKind("string", "the address and token of the server with the blob store: see head.py"),
    "head_lease": KeyKind("string", "the id of the blob store whose server is running"),
    "shipping_errors": KeyKind("hash", "why a node cannot ship its output to the head, by node"),
    "pools": KeyKind("hash", "the options, mode and state of each autoscaling pool: see pools.py"),
    "owners": KeyKind("hash", "by owner", lambda _: records.OwnerRecord),
    "purged_usage": KeyKind("hash", "by day, node and owner", lambda _: records.PurgedUsage),
    "job:JOB": KeyKind("hash", "the job's record, its metadata and its steps by id", _select_job_type),
    "active_jobs": KeyKind("zset", "the jobs that have not ended"),
    "jobs:OWNER": KeyKind("zset", "an owner's jobs by id"),
    "job_names:OWNER": KeyKind("zset", "an owner's jobs by name"),
    "submit_token:TOKEN": KeyKind("string", "the job that a submission created, for a repeated request"),
    "idempotency_keys": KeyKind("hash", "by owner and --key", lambda _: records.IdempotencyKeyRecord),
    "subscriptions": KeyKind("hash", "by job", lambda _: records.Subscription),
    "notification_outbox": KeyKind("zset", "packed NotificationRecords by their next delivery attempt"),
    "pages:STEP": KeyKind("hash", "the tasks' codes, by page"),
    "queued_pages:STEP": KeyKind("zset", "the pages before the step's cursor that may have queued tasks"),
    "attempts:STEP:PAGE": KeyKind("list", "packed attempts: see attempts.py"),
    "hooks:JOB": KeyKind("list", "packed attempts of node prepare and node release"),
    "retry_counts:STEP": KeyKind("hash", "by ordinal", lambda _: records.RetryCounts),
    "escalated_tasks:STEP": KeyKind("zset", "the queued tasks with raised limits, by memory"),
    "results:STEP": KeyKind("hash", "the content of FARM_RESULT, by ordinal"),
    "blob:DIGEST": KeyKind("string", "a specification, script, environment, input or table"),
    "blob_refcounts": KeyKind("hash", "the number of jobs that use a blob, by digest"),
    "job_blobs:JOB": KeyKind("set", "the digests of a job's blobs"),
    "nodes": KeyKind("hash", "by name", lambda _: records.NodeRecord),
    "claims:NODE": KeyKind("hash", "by runner", lambda _: records.ClaimRecord),
    "running:JOB": KeyKind("set", "the node and runner of each of a job's claims"),
    "node_heartbeats": KeyKind("zset", "nodes by their last heartbeat"),
    "node_failures:NODE": KeyKind("list", "a node's consecutive failed attempts"),
    "last_request_serial:RUNNER": KeyKind("string", "a runner's last request that claimed nothing"),
    "queue_owners:QUEUE": KeyKind("set", "the owners with ready steps in a queue"),
    "scheduling_classes:QUEUE:OWNER": KeyKind("zset", "scheduling classes by priority and fair share"),
    "class_jobs:CLASS": KeyKind("zset", "the jobs with ready steps in a scheduling class, by rank"),
    "unschedulable_classes": KeyKind("set", "the scheduling classes that no known node could run"),
    "available_nodes": KeyKind("zset", "the nodes with a free slot, by load"),
    "children:RUNNER": KeyKind("zset", "the jobs that a running task has submitted or waited for"),
    "lenders": KeyKind("set", "the claims that lend their CPUs to such jobs"),
    "dependents:SOURCE": KeyKind("list", "the dependencies on a job or step", lambda _: records.Dependency),
    "task_dependents:STEP": KeyKind("list", "the element-wise ones", lambda _: records.TaskDependency),
    "dependency_states:DEPENDENCY": KeyKind("string", "the status last counted for each upstream task"),
    "dependency_counts:DEPENDENCY": KeyKind("string", "the met and broken upstream tasks of each join group"),
    "reuse:TOKEN": KeyKind("hash", "the tasks that --skip-done has staged"),
    "reusing_jobs:JOB": KeyKind("set", "the jobs that reused this job's tasks"),
    "calls:STEP": KeyKind("hash", "pickled functions and arguments: see calls.py"),
    "call_results:STEP": KeyKind("stream", "pickled results that the submitter has not collected"),
    "submitters": KeyKind("zset", "steps of calls by their submitter's last renewal"),
    "operation:ID": KeyKind("hash", "the operation, its parts and its fenced steps", _select_operation_type),
    "operation:ID:claims": KeyKind("set", "the recalled claims that have not responded"),
    "operation:ID:unchecked_claims": KeyKind("set", "the claims that the operation has yet to examine"),
    "work_list": KeyKind("list", "deferred follow-up work", lambda _: records.WorkItem),
    "begin_timers": KeyKind("zset", "steps by their --begin time"),
    "requeue_delays": KeyKind("zset", "tasks that asked to be requeued, by the end of their delay"),
    "audit": KeyKind("stream", "a capped stream of AuditRecord"),
    "cancellations": KeyKind("hash", "by job id", lambda _: records.CancellationRecord),
    "login_url": KeyKind("string", "the sign-in URL of the shared monitor"),
    "login_token:USER": KeyKind("string", "the digest of a user's sign-in token, by the name in hexadecimal"),
    "events": KeyKind("stream", "a capped stream of EventRecord"),
    "job_completions": KeyKind("stream", "a capped stream of the jobs that have ended"),
    "celery:QUEUE": KeyKind("any", "Celery's queues and kombu's own keys"),
    "pending_dispatches": KeyKind("hash", "the number of dispatch messages in transit, by queue"),
}
"""By the key's name after "farm:". Words in capitals are variable."""

_PATTERNS_BY_PREFIX = {"".join(pattern.partition(":")[:2]): pattern for pattern in reversed(KEYS)}


def find_key_kind(key: str) -> KeyKind | None:
    """Return the family of `key`, or None if it is not declared."""
    name, colon, rest = key.removeprefix("farm:").partition(":")
    pattern = _PATTERNS_BY_PREFIX.get(name + colon, "")
    if name == "operation" and ":" in rest:
        pattern += ":" + rest.partition(":")[2]
    return KEYS.get(pattern)
