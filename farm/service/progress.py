"""Computes the `Progress` of selected tasks."""

from collections import Counter
from collections.abc import Iterable, Sequence

from farm.model.records import Progress
from farm.model.states import FINAL_STATES, TASK_STATES
from farm.protocol.query import TaskQuery
from farm.service.selection_reader import StepSelection, read_selected_jobs
from farm.store.connection import StoreConnection
from farm.store.jobs import JobState


def describe_canary_failure(job: JobState, selections: Sequence[StepSelection]) -> str | None:
    """Return a message if `job` cannot finish because a canary failed and the other tasks are held."""
    blocked = (step for step in job.steps if step.status.canary == "failed" and "held" in step.status.counts)
    name = next((step.selector for step in blocked), None)
    if name is None or job.status.final or not selections:
        return None
    return f"a canary of job {name} failed, so the rest is held: `farm retry`, `release` or `cancel` {name}"


def get_job_progress(job: JobState, selections: Sequence[StepSelection]) -> Progress:
    """Return the progress of one job's selected steps."""
    counts = sum((selection.count_states() for selection in selections), Counter[str]())
    if selections and all(selection.whole_job for selection in selections):
        # A whole job also waits for its node releases.
        ended, succeeded = job.status.final, job.status.state == "succeeded"
    else:
        ended, succeeded = counts.keys() <= FINAL_STATES, counts.keys() <= {"succeeded"}
    failure = None if ended else describe_canary_failure(job, selections)
    return Progress(counts, counts.total(), ended or failure is not None, succeeded, failure)


def sum_progress(parts: Iterable[Progress]) -> Progress:
    """Combine the progress of several jobs, with the counts in the order of `TASK_STATES`."""
    counts: Counter[str] = Counter()
    ended, succeeded, news = True, True, None
    for part in parts:
        counts.update(part.counts)
        ended, succeeded, news = ended and part.ended, succeeded and part.succeeded, news or part.news
    ordered = {state: counts[state] for state in TASK_STATES if counts[state]}
    return Progress(ordered, counts.total(), ended, succeeded, news)


def read_progress(connection: StoreConnection, query: TaskQuery) -> Progress:
    """Read the current progress of `query`."""
    selected = read_selected_jobs(connection, query.job_parts, query.filters)
    return sum_progress(get_job_progress(job, selections) for job, selections in selected)
