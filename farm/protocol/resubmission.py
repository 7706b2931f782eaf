"""The request from which a client builds a new job out of an old one."""

from dataclasses import dataclass

from farm.model.job.spec import JobSpec
from farm.protocol.base import Request
from farm.protocol.query import TaskQuery


@dataclass(frozen=True, slots=True)
class GetJobSpec(Request[JobSpec]):
    """Return a specification of the selected tasks of one job. It contains the job's environment."""

    query: TaskQuery
