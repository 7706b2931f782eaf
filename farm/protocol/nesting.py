"""Reports from inside a task. While a task waits for its child jobs, they may use its slot."""

from dataclasses import dataclass

from farm.model.job.parent import ParentTask
from farm.protocol.base import Request


@dataclass(frozen=True, slots=True)
class ReportWait(Request[None]):
    """Report that `parent` is polling for its child jobs. The report expires after five seconds."""

    parent: ParentTask
