"""The Lua scripts as typed functions. Each is named after its file in `farm/store/lua/`."""

from collections.abc import Mapping
from typing import Any, Protocol

lazy from farm.store.schema import messages, pools


class ScriptCaller(Protocol):
    """The part of StoreConnection that runs scripts. That class imports this module."""

    def call_script_with_blobs(self, name: str, request: Mapping[str, object], *blobs: bytes) -> list[Any]:
        """Run a script and return its reply, followed by its raw values."""


class Script[Request: Mapping[str, object], Reply]:
    """A script with the types of its request and reply."""

    def __init__(self, name: str) -> None:
        self.name = name

    def call(self, connection: ScriptCaller, request: Request, *blobs: bytes) -> Reply:
        """Run the script and return its reply, or raise ScriptError."""
        reply: Reply = connection.call_script_with_blobs(self.name, request, *blobs)[0]
        return reply

    def call_with_blobs(self, connection: ScriptCaller, request: Request) -> tuple[Reply, list[Any]]:
        """Run the script and return its reply, with the raw values that follow it."""
        reply, *blobs = connection.call_script_with_blobs(self.name, request)
        return reply, blobs


OPEN_STORE: Script[messages.OpenRequest, messages.OpenReply] = Script("open_store")
SET_CONFIG: Script[messages.SetConfigRequest, messages.SetConfigReply] = Script("set_config")
APPEND_AUDIT: Script[messages.AppendAuditRequest, messages.Empty] = Script("append_audit")
SHARE_FARM: Script[messages.ShareFarmRequest, messages.WriteReply] = Script("share_farm")
DRAIN_WORK_LIST: Script[messages.Empty, messages.WriteReply] = Script("drain_work_list")
RUN_SERVER_TICK: Script[messages.ServerTickRequest, messages.ServerTickReply] = Script("run_server_tick")
CHECK_SPACE: Script[messages.CheckSpaceRequest, messages.Empty] = Script("check_space")
STAGE_BLOB: Script[messages.StageBlobRequest, messages.Empty] = Script("stage_blob")
SUBMIT_JOB: Script[messages.SubmitRequest, messages.SubmitReply] = Script("submit_job")
COMMIT_AND_CLAIM: Script[messages.CommitRequest, messages.CommitReply] = Script("commit_and_claim")
RENEW_LEASE: Script[messages.RenewLeaseRequest, messages.RenewLeaseReply] = Script("renew_lease")
REPORT_NESTING: Script[messages.ReportNestingRequest, messages.WriteReply] = Script("report_nesting")
REGISTER_NODE: Script[messages.RegisterNodeRequest, messages.RegisterNodeReply] = Script("register_node")
RECORD_HEARTBEAT: Script[messages.HeartbeatRequest, messages.HeartbeatReply] = Script("record_heartbeat")
SET_NODE_STATE: Script[messages.SetNodeStateRequest, messages.WriteReply] = Script("set_node_state")
READ_NODES: Script[messages.ReadNodesRequest, messages.ReadNodesReply] = Script("read_nodes")
READ_JOBS: Script[messages.ReadJobsRequest, messages.ReadJobsReply] = Script("read_jobs")
READ_TASKS: Script[messages.ReadTasksRequest, messages.ReadTasksReply] = Script("read_tasks")
EXPLAIN_STEP: Script[messages.ExplainRequest, messages.ExplainReply] = Script("explain_step")
START_OPERATION: Script[messages.StartOperationRequest, messages.WriteReply] = Script("start_operation")
CONFIRM_OPERATION: Script[messages.ConfirmOperationRequest, messages.ConfirmOperationReply] = Script(
    "confirm_operation"
)
PURGE_JOBS: Script[messages.PurgeRequest, messages.PurgeReply] = Script("purge_jobs")
CHECK_CALLS: Script[messages.CheckCallsRequest, messages.AddCallsReply] = Script("check_calls")
ADD_CALLS: Script[messages.AddCallsRequest, messages.AddCallsReply] = Script("add_calls")
RENEW_SUBMITTER: Script[messages.RenewSubmitterRequest, messages.RenewSubmitterReply] = Script(
    "renew_submitter"
)
WITHDRAW_CALLS: Script[messages.WithdrawCallsRequest, messages.WriteReply] = Script("withdraw_calls")
UPDATE_POOL: Script[pools.UpdatePoolRequest, pools.UpdatePoolReply] = Script("update_pool")
COMPUTE_DEMAND: Script[pools.DemandRequest, pools.DemandReply] = Script("compute_demand")
EXPLAIN_POOLS: Script[pools.ExplainPoolsRequest, pools.ExplainPoolsReply] = Script("explain_pools")
