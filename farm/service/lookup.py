"""Resolution of selectors to job ids and job parts."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from farm.errors import NotFoundError
from farm.model.selectors import Selector, parse_selector
from farm.protocol.query import WHOLE_JOB, JobPart, JobParts
from farm.store import jobs
from farm.store.connection import StoreConnection
from farm.store.jobs import StepState
lazy from farm.store import specs

ALL_USERS = ("*", "all")


class Match(NamedTuple):
    """The jobs that a selector matches, and the part of each that it selects."""

    selector: Selector
    job_ids: list[int]
    job_part: JobPart


def list_owners(connection: StoreConnection, user: str) -> list[str]:
    """Return the owners that the value of `--user` denotes."""
    return jobs.list_owners(connection) if user in ALL_USERS else [user]


def _find_newest(connection: StoreConnection, owners: list[str], name: str | None) -> list[int]:
    return sorted(filter(None, (jobs.find_newest_job(connection, owner, name) for owner in owners)))[-1:]


def resolve_selector(connection: StoreConnection, selector: Selector, user: str) -> tuple[list[int], JobPart]:
    """Return the ids and the job part that `selector` denotes. A plain id is not checked for existence."""
    job_part = JobPart(selector.step, selector.indices)
    if selector.job is not None:
        return [selector.job], job_part
    owners = list_owners(connection, user)
    if selector.jobs is not None:
        job_ids = [job for owner in owners for job in jobs.list_owned_jobs(connection, owner, selector.jobs)]
    elif selector.last:
        job_ids = _find_newest(connection, owners, None)
    elif job_ids := _find_newest(connection, owners, selector.text):
        job_part = WHOLE_JOB
    elif listed := selector.listed_selectors:
        job_ids = list(merge_matches(resolve_selectors(connection, listed, user)))
    elif selector.pattern:
        names = [entry for owner in owners for entry in jobs.list_job_names(connection, owner)]
        # As for a name, the whole text takes precedence: '*-lr0.1' selects jobs, not task 1 of '*-lr0'.
        if job_ids := [job for name, job in names if fnmatchcase(name, selector.text)]:
            job_part = WHOLE_JOB
        else:
            job_ids = [job for name, job in names if selector.matches_name(name)]
    else:
        job_ids = _find_newest(connection, owners, selector.name)
    if not job_ids:
        subject = "no job" if user in ALL_USERS else f"no job of {user}'s"
        remedy = "`farm status --user all` lists the jobs"
        if "," in (selector.name or ""):
            remedy = "commas join only ids, so give other selectors one by one"
        raise NotFoundError(f"{subject} matches {selector.text!r}: {remedy}")
    return sorted(job_ids), job_part


def resolve_selectors(connection: StoreConnection, selectors: Iterable[object], user: str) -> list[Match]:
    """Resolve each selector. Raise NotFoundError if one of them matches no job."""
    matches = [
        Match(each, *resolve_selector(connection, each, user)) for each in map(parse_selector, selectors)
    ]
    unchecked_ids = [match.job_ids[0] for match in matches if match.selector.job is not None]
    if missing := jobs.find_missing_jobs(connection, unchecked_ids):
        raise NotFoundError(f"there is no job {missing[0]}: `farm status --user all` lists the jobs")
    return matches


def merge_matches(matches: Iterable[Match]) -> JobParts:
    """Return the union of `matches`, in ascending order of job id."""
    job_parts: JobParts = {}
    for _, job_ids, job_part in matches:
        for job_id in job_ids:
            job_parts.setdefault(job_id, []).append(job_part)
    return dict(sorted(job_parts.items()))


def check_job_parts(connection: StoreConnection, matches: Iterable[Match]) -> None:
    """Raise NotFoundError for a selector whose step or indices match no task in any of its jobs."""
    unmatched = {match.selector.text: match for match in matches if match.job_part != WHOLE_JOB}
    selectors_by_job: dict[int, list[str]] = {}
    for text, match in unmatched.items():
        for job_id in match.job_ids:
            selectors_by_job.setdefault(job_id, []).append(text)
    load_sweep = lru_cache(lambda digest: specs.load_step(connection, digest).sweep)

    def selects_task(job_part: JobPart, step: StepState) -> bool:
        if job_part.step not in (None, step.status.name):
            return False
        if job_part.indices is None:
            return step.status.total > 0
        first = next(load_sweep(step.spec).select_ordinals(job_part.indices), None)
        return first is not None and first.start < step.status.total

    for job in jobs.read_jobs(connection, list(selectors_by_job)):
        for text in selectors_by_job[job.status.job]:
            if text in unmatched and any(selects_task(unmatched[text].job_part, step) for step in job.steps):
                del unmatched[text]
    for text, match in unmatched.items():
        raise NotFoundError(f"no task of {text} matches: `farm tasks {match.job_ids[0]}` lists them")
