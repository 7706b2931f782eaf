"""The requests and replies of the Lua scripts, whose headers explain the fields.

A request's field that is None reaches Lua as nil.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired, TypedDict

from farm.store.schema.records import (
    ClaimRecord,
    FarmSettings,
    HealthCheck,
    JoinTables,
    LuaMap,
    NodeRecord,
    OperationOptions,
    OperationPart,
    PurgedUsage,
    SchedulingRecord,
    StepRecord,
    Subscription,
    TaskSignal,
    View,
)

type ErrorCode = Literal[
    "job_closed",
    "key_conflict",
    "name_in_use",
    "node_alive",
    "not_found",
    "stale_config",
    "staging_expired",
    "store_full",
    "unknown_node",
]
type Reports = Sequence[tuple[int, str, bytes] | tuple[int, str, bytes, bytes]]


class Empty(TypedDict):
    """A request or reply without fields."""


class WriteReply(TypedDict, total=False):
    """The reply of every script that writes."""

    backlog: bool  # The work list is not empty.
    work_deferred: bool  # This script added to it.


class OpenRequest(TypedDict):
    identity: str
    initial_settings: FarmSettings


class OpenReply(TypedDict):
    format: float
    identity: NotRequired[str]
    revision: NotRequired[int]
    config: NotRequired[str]
    shared: NotRequired[bool]


class AppendAuditRequest(TypedDict):
    record: bytes
    user: str
    cancelled_jobs: list[int]
    purged_jobs: list[int]


class ShareFarmRequest(TypedDict):
    uid: NotRequired[int]
    jobs: NotRequired[list[int]]


class SetConfigRequest(TypedDict):
    config: str
    settings: FarmSettings
    node_groups: Mapping[str, list[str]]
    revision: int | None


class SetConfigReply(WriteReply):
    revision: int


class CheckSpaceRequest(TypedDict):
    bytes: int


class StageBlobRequest(TypedDict):
    digest: str
    offset: int


class SubmittedEdge(TypedDict):
    condition: str
    source: NotRequired[str]
    sibling: NotRequired[int | None]
    per_task: NotRequired[bool]
    tables: NotRequired[JoinTables]


class StagedReuse(TypedDict):
    key: str
    chunk_count: int
    source_jobs: list[int]


class SubmittedStep(TypedDict):
    number: int
    name: str
    total: int
    scheduling: SchedulingRecord
    call_token: str | None
    held: bool | None
    begin_at: float | None
    canaries: list[int] | None
    has_task_dependencies: bool | None
    edges: list[SubmittedEdge]
    reused: NotRequired[StagedReuse]


class SubmitRequest(TypedDict):
    token: str
    revision: int
    name: str
    owner: str
    uid: int | None
    key: str | None
    digest: str | None
    metadata: bytes
    prepare: str | None
    release: str | None
    subscription: Subscription | None
    steps: list[SubmittedStep]
    sizes: dict[str, int]
    blobs: dict[str, bytes]


class SubmitReply(WriteReply):
    job: int
    existed: NotRequired[bool]
    unschedulable_steps: NotRequired[list[int]]
    completion_position: NotRequired[str]


class RunnerRequest(TypedDict):
    node: str
    runner: str


class CommitRequest(RunnerRequest):
    instance: str | None
    close_serial: int | None
    reports: Reports
    serial: int
    claim_next: bool
    dispatch_message: tuple[str, str, int] | None
    task_duration: int | None
    batch_window: int
    log_offsets: Mapping[str, int]
    drain_reason: str | None
    interpreter_age: str | None
    account_rejection: str | None


class CommitReply(WriteReply, total=False):
    claim: ClaimRecord
    owner: str
    uid: int
    lease: int
    now: int


class RenewLeaseRequest(RunnerRequest):
    serial: int
    current_ordinal: int
    reports: Reports
    task_duration: int | None
    idle: bool
    progress: tuple[int, int, bytes | None] | None


class RenewLeaseReply(WriteReply):
    decision: str
    lease: NotRequired[int]
    signals: NotRequired[list[TaskSignal]]
    wait_remaining: NotRequired[int]
    time_limit: NotRequired[int]


class ReportNestingRequest(RunnerRequest):
    owner: str | None
    children: Sequence[int]
    waiting: bool


class RegisterNodeRequest(TypedDict):
    node: str
    instance: str
    host: str
    pid: int
    log_directory: str
    capacity: dict[str, int]
    gpus: Sequence[str]
    groups: Sequence[str]
    lifetime: int | None
    switches_user: bool
    uses_cgroups: bool
    version: str | None


class RegisterNodeReply(WriteReply):
    queues: list[str]


class HeartbeatRequest(TypedDict):
    node: str
    instance: str
    consuming: bool
    worker_pid: int | None
    accepted_accounts: Sequence[str]


class HeartbeatReply(WriteReply):
    state: str
    queues: list[str]
    claim_count: int
    idle: bool
    restart_requested: NotRequired[bool]
    health_check: NotRequired[HealthCheck]
    recalled: LuaMap[int]
    lease: int
    purge_count: int
    sequence: int
    drains_backlog: NotRequired[bool]
    rejected_accounts: NotRequired[dict[str, str]]


class ServerTickRequest(TypedDict):
    instance: str
    term: int


class ServerTickReply(WriteReply):
    is_leader: bool
    lease: int
    drains_backlog: NotRequired[bool]
    rejected_accounts: NotRequired[dict[str, str]]


class SetNodeStateRequest(TypedDict):
    name: str
    action: str
    reason: str | None
    age: int
    start_at: NotRequired[int | None]
    end_at: NotRequired[int | None]


class ReadNodesRequest(TypedDict):
    names: list[str] | None


class ObservedNode(NodeRecord):
    """A node, and whether its last heartbeat is overdue."""

    silent: bool


class NodeWithClaims(ObservedNode):
    """A node as `read_nodes` returns it, with its times on the wall clock."""

    claims: list[ClaimRecord]
    step_names: LuaMap[str]
    reserved_for: NotRequired[str]


class ReadNodesReply(TypedDict):
    nodes: list[NodeWithClaims]
    remaining: list[str]


class ReadJobsRequest(TypedDict):
    jobs: list[int]


class ReadJobsReply(TypedDict):
    read_count: int
    event_position: str
    completion_position: str


class ReadTasksRequest(TypedDict):
    pages: Sequence[tuple[str, int]]
    records: Literal["all", "own"] | None


class StepSummary(TypedDict):
    job: int
    name: str
    total: int
    default_code: str
    view: View


class ReadTasksReply(TypedDict):
    steps: LuaMap[StepSummary]
    claims: list[ClaimRecord]
    silent: LuaMap[bool]
    event_position: str


class ExplainRequest(TypedDict):
    step: str


class NodeExplanation(TypedDict):
    node: ObservedNode
    eligible: bool
    reason: str
    detail: NotRequired[str]
    reserved_for: NotRequired[str]


class Competitor(TypedDict):
    job: int
    owner: str
    priority: int
    reason: str


class ExplainReply(TypedDict):
    competitor: NotRequired[Competitor]
    step: StepRecord
    nodes: list[NodeExplanation]
    limit: NotRequired[str]
    detail: NotRequired[str | int]
    capacity: LuaMap[int]
    used: LuaMap[int]


class StartOperationRequest(TypedDict):
    id: str
    first_part: int
    parts: list[OperationPart]
    revision: int | None
    operation: NotRequired[OperationOptions]


class ConfirmOperationRequest(TypedDict):
    id: str
    wait_for_exit: bool


class ConfirmOperationReply(TypedDict):
    applied: bool
    task_count: int
    job_count: int
    waiting: int
    silent: LuaMap[bool]
    remaining_count: int


class PurgeRequest(TypedDict):
    jobs: list[int]
    dry_run: bool
    ended_at: list[int] | None
    usage: Mapping[int, Sequence[PurgedUsage]]


class PurgeReply(WriteReply, total=False):
    purged: list[int]
    reusing_jobs: list[list[int]]
    remaining_count: int


class CallsRequest(TypedDict):
    step: str
    token: str


class CheckCallsRequest(CallsRequest):
    first_ordinal: int
    bytes: int


class AddCallsRequest(CallsRequest):
    first_ordinal: int
    count: int
    staged_field: str | None


class AddCallsReply(WriteReply, total=False):
    added: bool


class RenewSubmitterRequest(CallsRequest):
    read_position: str
    collected_bytes: int
    accepts_calls: bool
    done: bool
    obsolete_fields: Sequence[str]


class RenewSubmitterReply(WriteReply):
    lease: int


class WithdrawCallsRequest(CallsRequest):
    ordinals: Sequence[int]
