"""The records in the store.

An optional field is absent, never nil, and an optional bool is a flag that is usually true or absent. Times
and durations are in milliseconds unless a comment says otherwise. Ids: a step is "JOB:NUMBER", a task
dependency is "STEP:INDEX", and a scheduling class is "QUEUE PRIORITY DIGEST OWNER".
"""

from typing import Literal, NotRequired, TypedDict

type LuaMap[Value] = dict[str, Value] | list[tuple[str, Value]]
"""A map that may be empty. Lua packs an empty table as a list, so Python must pass it through `dict`."""
type WallTime = int
type MonotonicTime = int
"""A time on the store's monotonic clock: see `db.monotonic` in Lua."""
type Resources = dict[str, int]
"""Amounts of "cpus", "mem", "gpus" and "resource:NAME"."""
type Condition = Literal["ok", "any", "fail", "start", "first_start"]
type HostState = Literal["preparing", "ready", "due", "releasing"]
type View = Literal["open", "waiting", "held", "skipped", "cancelled"]


class FairShareSettings(TypedDict):
    """The `[fair_share]` table. Usage from before `enabled_at` does not count."""

    half_life: int
    shares: LuaMap[int]
    enabled_at: NotRequired[MonotonicTime]


class Preemption(TypedDict):
    """The claims on one node that are being requeued for `task_count` tasks of a scheduling class."""

    scheduling_class: str
    task_count: int
    runners: dict[str, bool]


class TaskScripts(TypedDict):
    """The paths of the prolog and the epilog, and their timeout in seconds."""

    prolog: NotRequired[str | None]
    epilog: NotRequired[str | None]
    timeout: float


class ClaimScripts(TaskScripts):
    """The scripts that run around a claim, and the owner of its job."""

    owner: str


class HealthCheck(TypedDict):
    """The path of the health check, and its timeout and interval in seconds."""

    path: str
    timeout: float
    interval: float


class FarmSettings(TypedDict):
    """The part of the configuration that Lua applies."""

    lease: int
    max_reruns: int
    owner_limits: LuaMap[int]
    capacity: LuaMap[int]
    quotas: NotRequired[dict[str, Resources]]  # By owner or "*", with "gpus" in GPU_UNITS.
    fair_share: NotRequired[FairShareSettings]
    task_scripts: NotRequired[TaskScripts]
    health_check: NotRequired[HealthCheck]


class FarmRecord(FarmSettings):
    """The store's identity and its farm-wide counters."""

    identity: str
    shared: NotRequired[bool]  # Users are authenticated, and tasks run as their submitter.
    revision: int  # Of the configuration.
    used: LuaMap[int]
    last_heartbeat_at: MonotonicTime  # From any node.
    reachable_since: MonotonicTime  # The end of the last gap in heartbeats.
    clock_offset: NotRequired[int]  # The monotonic clock minus the wall clock.
    round_robin_index: int
    last_job_id: int
    dispatch_count: int
    index_version: int  # Grows when a job enters a scheduling class or the configuration changes.
    purge_count: int
    fences: list[str]  # The operations in progress.
    backlog: NotRequired[bool]  # The work list is not empty.
    preemptions: NotRequired[dict[str, Preemption]]  # By node.
    backlog_node: NotRequired[str]
    backlog_node_until: NotRequired[MonotonicTime]
    lender_count: NotRequired[int]


class OwnerRecord(TypedDict):
    """An owner's current usage, for fair share and quotas."""

    cpus: int
    preemptible_cpus: NotRequired[int]
    lent_cpus: NotRequired[int]  # Without preemptible claims, as are `gpus` and `mem`.
    gpus: NotRequired[int]  # In GPU_UNITS.
    mem: NotRequired[int]
    average_cpus: NotRequired[float]
    averaged_at: NotRequired[MonotonicTime]
    task_count: int
    quantum_used: int
    round_robin_index: int
    lender_count: NotRequired[int]


class PurgedUsage(TypedDict):
    """The usage of one owner's purged jobs on one node and day."""

    day: str
    node: str
    owner: str
    sums: dict[str, float]  # The fields of `UsageTotals` that are not zero.


class JobRecord(TypedDict):
    """A job's state, which is derived from its steps."""

    id: int
    name: str
    owner: str
    uid: NotRequired[int]  # The owner's, on a shared farm.
    key: NotRequired[str]
    state: str
    submitted_at: WallTime
    started_at: NotRequired[WallTime]
    ended_at: NotRequired[WallTime]
    step_count: int
    prepare: NotRequired[str]  # The digest of the hook's specification, as is `release`.
    release: NotRequired[str]
    cpus: int
    quantum_used: int
    round_robin_index: int
    rank: NotRequired[float]  # Its score in `class_jobs`.
    ready_steps: LuaMap[list[int]]  # Step numbers by scheduling class.
    active_counts: LuaMap[int]  # Steps by `active_state`.
    fault_counts: LuaMap[int]  # Steps by `fault`.
    fault: NotRequired[Literal["failed", "cancelled", "skipped"]]
    cancelled: NotRequired[bool]
    hosts: LuaMap[HostState]
    prepare_failed_nodes: LuaMap[bool]
    prepare_losses: NotRequired[LuaMap[int]]
    hook_attempt_count: NotRequired[int]
    has_subscription: NotRequired[bool]
    is_start_notified: NotRequired[bool]
    notified_state: NotRequired[str]  # What its dependents were last told: see jobs.notify_dependents.
    has_dependents: NotRequired[bool]
    nesting_depth: NotRequired[int]


class JobMetadata(TypedDict):
    """What Python stores about a job for display. Lua does not unpack it."""

    labels: dict[str, str]
    after: list[list[tuple[str, int | None, str | None]]]  # For each step: option, job, rest of the selector.
    canary_steps: NotRequired[dict[str, tuple[list[int], int]]]  # By step name: canaries, reused task count.
    match_keys: NotRequired[dict[str, list[str]]]  # --match, by step name.


class AuditRecord(TypedDict):
    """An entry of the audit log. Lua does not unpack it, so its fields may be None."""

    user: str
    actor: str | None
    action: str
    owner: str | None  # Of `jobs`.
    jobs: list[int]
    detail: str


class CancellationRecord(TypedDict):
    """The latest request that cancelled tasks of a job."""

    user: str
    at: WallTime


class Subscription(TypedDict):
    """A job's --notify targets, which contain credentials, and the set of its --notify-on events."""

    targets: list[str]
    events: dict[str, bool]


class NotificationRecord(TypedDict):
    """A notification that has not been delivered yet. `state` is the job's state at `created_at`."""

    job: int
    name: str
    event: Literal["start", "end", "canary"]
    state: str
    target: str
    created_at: WallTime


class IdempotencyKeyRecord(TypedDict):
    """The job that was submitted with a --key, and the digest of its specification."""

    job: int
    digest: str


class Requirements(TypedDict):
    """What a step needs from a node."""

    resources: Resources
    nodes: NotRequired[dict[str, bool]]
    exclude: NotRequired[dict[str, bool]]
    groups: NotRequired[list[list[str]]]  # A node must be in one group of each list.
    tags: NotRequired[dict[str, int]]  # The limit of tasks per node, by tag.
    exclusive: NotRequired[bool]
    max_cpus: NotRequired[int]
    mem_per_cpu: NotRequired[int]  # Present only with `exclusive` or `max_cpus`.
    spread: NotRequired[bool]
    preemptible: NotRequired[bool]
    gpu_share: NotRequired[int]  # The GPU_UNITS of one device. resources["gpus"] is then 1.
    time_limit: NotRequired[int]


class TaskLimits(TypedDict, total=False):
    """The limits that --max-mem and --max-time can raise."""

    mem: int
    time_limit: int


class Escalation(TypedDict):
    """A revision's own limits and scheduling class, and the limits up to which its tasks escalate."""

    base_limits: TaskLimits
    base_class: str
    maximums: TaskLimits


class StepScheduling(TypedDict):
    """The fields of a step that change with each revision."""

    spec: str  # The digest of the revision's specification.
    requirements: Requirements
    priority: int  # For a preemptible step, less PREEMPTIBLE_OFFSET.
    queue: str
    direct_dispatch: NotRequired[bool]  # Dispatch messages go to single nodes, not to `queue`.
    max_running: NotRequired[int]
    retries: NotRequired[int]
    no_rerun: NotRequired[bool]
    max_failures: NotRequired[int]


_RequirementsDigest = TypedDict("_RequirementsDigest", {"class": str})


class SchedulingRecord(StepScheduling, _RequirementsDigest):
    """A revision as a submission or an operation supplies it."""

    per_node: NotRequired[int]
    maximums: NotRequired[TaskLimits]


class JoinTables(TypedDict):
    """The digests of the tables that pair the tasks of two steps."""

    upstream: str
    groups: str
    members: str
    downstream: str


class Dependency(TypedDict):
    """A step's dependency on a whole job or step."""

    source: str
    downstream: str
    condition: Condition
    status: Literal["blocked", "met", "failed", "cancelled", "skipped", "succeeded", "unneeded"]


class TaskDependency(TypedDict):
    """An element-wise dependency. Without `tables`, it pairs equal ordinals."""

    id: str
    upstream: str
    downstream: str
    condition: Condition
    tables: NotRequired[JoinTables]


class StepRecord(StepScheduling):
    """A step's task counts and flags."""

    id: str
    job: int
    number: int
    name: str
    owner: str
    total: int
    revision: int
    default_code: str  # The code of a task whose page does not exist.
    counts: LuaMap[int]  # Tasks by code.
    view: View
    cursor: int  # The first page that may have queued tasks that are not in `queued_pages`.
    has_queued_pages: NotRequired[bool]
    claim_count: int
    startable_count: int
    blocker_count: int
    broken_dependencies: LuaMap[str]  # The status, by "SOURCE CONDITION".
    held: NotRequired[bool]
    begin_at: NotRequired[WallTime]
    closed: NotRequired[Literal["cancelled", "skipped"]]
    interrupted: NotRequired[bool]  # It was cancelled while active.
    partly_cancelled: NotRequired[bool]
    canaries: NotRequired[list[int]]
    canary_failed: NotRequired[bool]
    has_hooks: NotRequired[bool]
    prepare_failed: NotRequired[bool]
    task_dependencies: NotRequired[list[TaskDependency]]
    has_dependents: NotRequired[bool]
    has_task_dependents: NotRequired[bool]
    has_start_dependents: NotRequired[bool]  # An edge with the condition "start" has it as its source.
    notified_state: NotRequired[str]
    active_state: NotRequired[Literal["running", "queued", "waiting", "held"]]
    fault: NotRequired[Literal["failed", "cancelled", "skipped", "unneeded"]]
    scheduling_class: str
    indexed_class: NotRequired[str]  # The class under which it is indexed now.
    failure_baseline: NotRequired[int]  # The failures that `max_failures` ignores.
    has_retry_counts: NotRequired[bool]
    duration_estimate: NotRequired[int]  # In microseconds.
    reserved_nodes: NotRequired[LuaMap[bool]]
    leftover_task_count: NotRequired[int]
    escalation: NotRequired[Escalation]
    escalated_count: NotRequired[int]  # Queued tasks with raised limits. Absent until a limit is raised.
    # Only steps of Python calls have the remaining fields.
    call_token: NotRequired[str]
    accepts_calls: NotRequired[bool]
    last_lost_call: NotRequired[int]
    uncollected_bytes: NotRequired[int]
    collected_bytes: NotRequired[int]
    result_buffer_full: NotRequired[bool]
    submitter_silent_since: NotRequired[MonotonicTime]
    abandoned: NotRequired[bool]
    has_idle_claims: NotRequired[bool | int]


class RetryCounts(TypedDict):
    """The attempts of a task that has been queued more than once."""

    attempts: int
    failures: int
    losses: int
    failed_on: NotRequired[str]
    limits: NotRequired[TaskLimits]  # Those that have been raised.


class TagUsage(TypedDict):
    """The claims on a node that carry one tag, counted by their limit. The lowest limit applies."""

    count: int
    limit: int
    limits: dict[str, int]


class NodeBackoff(TypedDict):
    """A scheduling class that a failing node leaves to other nodes for a while."""

    scheduling_class: str
    step: str
    expires_at: MonotonicTime


class MaintenanceWindow(TypedDict):
    """A period in which a node is drained."""

    start_at: WallTime
    end_at: NotRequired[WallTime]
    reason: str
    has_drained: NotRequired[bool]  # The node's drain_reason comes from this window.


class NodeRecord(TypedDict):
    """A node's registration, and the sums of its claims."""

    name: str
    instance: str
    host: str
    pid: int
    worker_pid: NotRequired[int]
    log_directory: str
    replaced_at: NotRequired[int]  # When another state directory took over the name, on the wall clock.
    state: Literal["up", "stopping", "stopped", "removed"]
    capacity: Resources
    used: LuaMap[int]
    gpus: list[str]
    busy_gpus: LuaMap[bool]
    gpu_shares: NotRequired[dict[str, int]]  # The allocated GPU_UNITS of each shared device.
    preemptible_count: NotRequired[int]
    maintenance: NotRequired[MaintenanceWindow]
    version: NotRequired[str]
    restart_requested: NotRequired[bool]  # Until the node registers again.
    tags: LuaMap[TagUsage]
    declared_groups: list[str]
    groups: dict[str, bool]
    queues: list[str]
    last_heartbeat_at: MonotonicTime
    expires_at: NotRequired[MonotonicTime]
    consuming: NotRequired[bool]
    evicting: NotRequired[bool]
    switches_user: NotRequired[bool]  # It runs each task as the job's owner.
    rejected_accounts: NotRequired[dict[str, str]]  # Why it cannot run tasks as each "UID:NAME".
    uses_cgroups: NotRequired[bool]
    claim_count: int  # Without expired claims.
    hosted_jobs: LuaMap[HostState]
    recalled: LuaMap[int]  # The claim's serial, by runner.
    drain_reason: NotRequired[str]
    resumed_at: NotRequired[MonotonicTime]
    reserved_step: NotRequired[str]
    indexed_load: NotRequired[float]  # Its score in `available_nodes`.
    consecutive_failures: NotRequired[int]
    fault_count: NotRequired[int]
    backoff: NotRequired[NodeBackoff]
    loans: NotRequired[dict[Literal["lent", "borrowed", "overlap"], int]]


class Signal(TypedDict):
    """A signal for running tasks."""

    number: int
    only: NotRequired[str | None]


class TaskSignal(Signal):
    """A signal for one task, which its runner receives when it renews the lease."""

    ordinal: int


class TimeExtension(TypedDict):
    """The raised time limit of one running task."""

    ordinal: int
    time_limit: int


class ClaimRecord(TypedDict):
    """A runner's right to run some tasks of one page, or one hook, and the resources that it holds."""

    node: str
    runner: str
    serial: int
    kind: Literal["task", "prepare", "release"]
    job: int
    step: NotRequired[str]
    revision: int
    spec: str
    claimed_at: int  # In microseconds on the wall clock.
    expires_at: MonotonicTime
    log_offset: NotRequired[int]
    index_version: int
    first_ordinal: int
    ordinals: list[int]  # Those that have not been reported.
    attempt_numbers: NotRequired[list[int]]
    is_calls: NotRequired[bool]
    resources: LuaMap[int]
    farm_resources: NotRequired[LuaMap[int]]
    tags: NotRequired[dict[str, int]]
    deadline: NotRequired[MonotonicTime]
    gpus: NotRequired[list[str]]
    gpu_share: NotRequired[int]  # `resources` then has no "gpus".
    quota_class: NotRequired[Literal["counted", "preemptible"]]  # Absent if only its CPUs count.
    node_scripts: NotRequired[ClaimScripts]
    extension: NotRequired[TimeExtension]
    borrowed_cpus: NotRequired[int]
    expired: NotRequired[bool]
    requeue_ordinal: NotRequired[int]
    signals: NotRequired[list[TaskSignal]]
    idle_action: NotRequired[Literal["stay", "leave"]]
    nesting_depth: NotRequired[int]
    wait_expires_at: NotRequired[MonotonicTime]
    lending: NotRequired[bool]
    limits: NotRequired[TaskLimits]  # Only if its step escalates.
    cpu_time: NotRequired[int]  # In microseconds. The running task's usage and result, as last reported.
    max_rss_kib: NotRequired[int]
    has_result: NotRequired[bool]


class OperationOptions(TypedDict):
    """What an operation does. With `states`, it applies only to tasks in those states."""

    action: str
    states: NotRequired[dict[str, bool] | None]
    signal: NotRequired[Signal | None]
    begin_at: NotRequired[float | None]
    time_limit: NotRequired[int | None]  # To which an alter raises the limits of running tasks.


_Range = TypedDict("_Range", {"from": int, "to": int}, total=False)


class OperationProgress(_Range, total=False):
    """Where an operation continues within its current part."""

    range_index: int
    task_count: int
    expanded_until: int
    flag_applied: bool
    applied: bool
    claims_listed: bool


class OperationRecord(OperationOptions):
    """A cancel, hold, release, retry, alter, requeue or signal."""

    part_count: int
    completed_parts: int
    task_count: int
    job_count: int
    last_job_id: NotRequired[int]
    paused_step: NotRequired[str]
    progress: NotRequired[OperationProgress]


class OperationPart(TypedDict):
    """Some of an operation's tasks in one step."""

    step: str
    ranges: NotRequired[list[int]]  # Start, stop, start, stop and so on. Absent for the whole step.
    whole_job: NotRequired[bool]
    scheduling: NotRequired[SchedulingRecord | None]
    is_last: NotRequired[bool]  # No later part selects this step.


class ErasedStep(TypedDict):
    """The keys of a purged step that remain to be deleted."""

    id: str
    page_count: int
    dependency_count: int


class WorkItem(_Range, total=False):
    """Follow-up work that exceeded a script's budget. `kind` names the handler, which defines the rest."""

    kind: str
    id: str
    job: int
    step: str
    source: str
    downstream: str
    key: str
    cursor: str
    index: int
    passes: int
    old: str
    new: str
    edge: TaskDependency
    edges: list[tuple[str, Condition]]
    ranges: list[tuple[int, int]]
    steps: list[ErasedStep]


class EventRecord(TypedDict, total=False):
    """What one script changed: see `EventEntry`."""

    node: str
    codes: list[tuple[str, int, str]]
    views: list[tuple[str, str]]
    jobs: list[tuple[int, str]]
    totals: list[tuple[str, int]]
