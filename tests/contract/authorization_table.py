"""Who may send each request type. A new request type needs a line here.

Each line builds a request from `job`: see `test_authorization.py`. The requests leave the job unchanged.
"""

from datetime import UTC, datetime

from farm.model.calls import START
from farm.model.job.parent import ParentTask
from farm.model.node import NodeOptions
from farm.model.pools import PoolOptions
from farm.model.states import TASK_STATES

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

ANYONE = {
    "CheckParameters": lambda job: [job.query],
    "CreateLoginLink": lambda job: [],
    "DescribeStep": lambda job: [job.id, "main"],
    "ExplainPendingSteps": lambda job: [job.id, ["main"]],
    "FindJobs": lambda job: ["all"],
    "FindReuseCandidates": lambda job: [job.submission],
    "GetBackgroundStatus": lambda job: [],
    "GetCancellation": lambda job: [job.id],
    "GetConfig": lambda job: [],
    "GetEventPosition": lambda job: [],
    "GetHookCommands": lambda job: [job.id],
    "GetIdentity": lambda job: [],
    "GetProgress": lambda job: [job.query],
    "GetServerInfo": lambda job: [],
    "GetStoreClock": lambda job: [],
    "GetUsage": lambda job: [job.query],
    "ListAuditEntries": lambda job: [],
    "ListCanarySteps": lambda job: [job.query],
    "ListForecasts": lambda job: [job.query],
    "ListHookAttempts": lambda job: [job.id],
    "ListJobNames": lambda job: ["all"],
    "ListJobs": lambda job: [job.query],
    "ListLeftovers": lambda job: [job.query],
    "ListLostOutput": lambda job: [job.query],
    "ListNodes": lambda job: [],
    "ListQueues": lambda job: [],
    "ListRecentJobs": lambda job: [EPOCH],
    "ListStepInfo": lambda job: [job.query],
    "ListSteps": lambda job: [job.query],
    "ListTaskGroups": lambda job: [job.query, tuple(TASK_STATES)],
    "ListTasks": lambda job: [job.query],
    "PreviewJob": lambda job: [job.submission],
    "ReadRunTimes": lambda job: [job.tasks],
    "ReadStateChanges": lambda job: [(0, 0)],
    "ReadTaskIndices": lambda job: [[job.tasks]],
    "ReadTaskRecords": lambda job: [[job.tasks]],
    "ReadTaskStates": lambda job: [job.id, "main", range(1)],
    "ReportWait": lambda job: [ParentTask("n1", "0")],
    "ResolveAllocations": lambda job: [((job.id, "main", 0),)],
    "ResolveSelectors": lambda job: [[str(job.id)]],
    "SearchJobs": lambda job: [],
    "SubmitJobs": lambda job: [[job.submission]],
    "WaitForTasks": lambda job: [job.query],
    "WatchEvents": lambda job: [job.query],
}
OWNER = {
    "AddCalls": lambda job: [job.calls, 0, [], {}],
    "ChangeTasks": lambda job: [job.query, "hold"],
    "DescribeTask": lambda job: [job.id, "main", 0],
    "ExplainTasks": lambda job: [job.query],
    "ExportJobs": lambda job: [[job.id]],
    "FindCalls": lambda job: [job.id, [0], frozenset(TASK_STATES)],
    "GetJobSpec": lambda job: [job.query],
    "GetResultLayout": lambda job: [job.query],
    "GetTableChunk": lambda job: [job.id, "main", "0"],
    "GroupSampledFailures": lambda job: [job.tasks],
    "ListFailures": lambda job: [job.query],
    "ListResultColumns": lambda job: [job.query],
    "ListResultRows": lambda job: [job.query],
    "PurgeJobs": lambda job: [{job.id: EPOCH}, True],
    "ReadCallResults": lambda job: [job.calls, START],
    "ReadOutput": lambda job: [job.query],
    "ReadOutputBatch": lambda job: [job.id, "main", 0, 1],
    "ReadSampledResults": lambda job: [job.tasks],
    "RenewSubmitter": lambda job: [job.calls, [], START],
    "WithdrawCalls": lambda job: [job.calls, [0]],
}
ADMIN = {
    "AddPool": lambda job: [PoolOptions("p", "command", 1, NodeOptions(home="", slots=1), start="true")],
    "ApplyConfig": lambda job: [job.config],
    "CheckStore": lambda job: [],
    "ExportLogs": lambda job: [],
    "ListPools": lambda job: [],
    "ReadBackup": lambda job: [],
    "RedeemLoginToken": lambda job: ["0"],
    "RegisterMonitor": lambda job: ["http://127.0.0.1:1/sign-in"],
    "SetNodeState": lambda job: ["no-such-node", "drain"],
    "SetPoolMode": lambda job: ["no-such-pool", "paused"],
    "StopNode": lambda job: ["no-such-node"],
}
OWNER_ONLY = {"GetJobSpec"}
"""The rows of OWNER that an administrator may not send."""
