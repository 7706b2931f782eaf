"""`Job`: a selection of one whole job."""

from farm.client.selection import Selection
from farm.client.transport import Transport
from farm.errors import NotFoundError
from farm.model.records import Attempt, JobStatus
from farm.protocol.jobs import ListHookAttempts
from farm.protocol.query import TaskQuery
lazy from farm.client.steps import StepDetail
lazy from farm.protocol.steps import GetHookCommands


class Job(Selection):
    """A submitted job. It is accepted wherever a selector is, as in `after=job`."""

    def __init__(
        self,
        transport: Transport,
        job_id: int,
        warnings: list[str] | None = None,
        completion_position: str | None = None,
    ) -> None:
        super().__init__(transport, TaskQuery.from_job_ids([job_id]))
        self.id, self._completion_position = job_id, completion_position
        self.warnings = warnings or []
        """The warnings from its submission, such as that no known node can run it."""

    def __repr__(self) -> str:
        return f"<farm.Job {self.id}>"

    def __str__(self) -> str:
        return str(self.id)

    def status(self) -> JobStatus:
        """Return the job's state and its task counts."""
        for status in self.jobs():
            return status
        raise NotFoundError(f"job {self.id} has been purged")

    def steps(self) -> list[StepDetail]:
        """Return each step's command, sweep and current scheduling options."""
        return [step.detail for step in self.read_step_details()]

    def get_hook_commands(self) -> dict[str, str]:
        """Return the shell lines of the job's hooks, under the keys `prepare` and `release`."""
        return self.transport.send(GetHookCommands(self.id))

    def hooks(self) -> list[Attempt]:
        """Return the job's attempts of node prepare and node release."""
        return self.transport.send(ListHookAttempts(self.id))
