"""Requests that submit and preview jobs."""

from dataclasses import dataclass

from farm.model.command.programs import Programs
from farm.model.job.parent import ParentTask
from farm.model.job.spec import JobSpec
from farm.model.records import StepPreview
from farm.protocol.base import Request


@dataclass(frozen=True, slots=True)
class ReuseInput:
    """What `--skip-done` needs to know about one step's files, which only the client may read."""

    identifiers: frozenset[str]
    """Every word in the command and its scripts that could name an environment variable."""
    file_checks: dict[int, tuple[int, str | None]]
    """By ordinal: the `claimed` time of the checked candidate, and why its files are stale, or None.

    The service selects the candidates again, and reuses one only if it is listed here as not stale.
    """


@dataclass(frozen=True, slots=True)
class Submission:
    """A job specification with the facts that the client read from its file system."""

    spec: JobSpec
    programs: list[Programs]
    """The installed programs of each step, followed by those of node prepare and of node release."""
    reuse_inputs: list[ReuseInput]
    """One for each step if `spec.skip_done` is set."""


@dataclass(frozen=True, slots=True)
class SubmittedJob:
    """A job that was created, or that already had the submission's key."""

    job_id: int
    warnings: list[str]
    existed: bool = False
    completion_position: str | None = None
    """A position in the stream of job completions that precedes this job's completion."""
    lacks_server: bool = False
    """The job has notifications, and no server is running that would send them."""


@dataclass(frozen=True, slots=True)
class SubmitJobs(Request[list[SubmittedJob]]):
    """Validate all jobs, then submit them in order. The principal owns them."""

    submissions: list[Submission]
    parent: ParentTask | None = None


@dataclass(frozen=True, slots=True)
class PreviewJob(Request[list[StepPreview]]):
    """Validate a job and describe each step's first and last task, with 0 as the job id."""

    submission: Submission
    offline: bool = False
    """Assume the default configuration and no earlier jobs, because the farm is not running."""
