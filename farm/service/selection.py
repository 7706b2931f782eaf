"""Handlers of `farm.protocol.selection`."""

from collections.abc import Collection
from datetime import datetime

from farm.errors import NotFoundError
from farm.model.values import make_unknown_name_error
from farm.protocol.query import WHOLE_JOB, TaskQuery
from farm.protocol.selection import CheckParameters, FindJobs, ListJobNames, ResolveSelectors
from farm.service import lookup
from farm.service.dispatch import Access, Principal, handles
from farm.service.selection_reader import read_matching_jobs, read_selected_steps
from farm.store import jobs
from farm.store.connection import StoreConnection
lazy from farm.service.authorization import authorize_filters
lazy from farm.store import indexes


@handles(ResolveSelectors, Access.ANYONE)
def resolve_selectors(
    connection: StoreConnection, principal: Principal, request: ResolveSelectors
) -> TaskQuery:
    matches = lookup.resolve_selectors(connection, request.selectors, request.user or principal.name)
    query = TaskQuery(lookup.merge_matches(matches), request.filters)
    if not principal.is_admin:
        authorize_filters(connection, principal, query)
    if len(matches) > 1 and any(match.job_part != WHOLE_JOB for match in matches):
        lookup.check_job_parts(connection, matches)
    if matches and not query.is_whole_jobs and not any(read_matching_jobs(connection, query)):
        check_parameters(connection, principal, CheckParameters(query))
        selectors, job_id = " ".join(request.selectors[:5]), next(iter(query.job_parts))
        raise NotFoundError(f"no task of {selectors} matches: `farm tasks {job_id}` lists them")
    return query


@handles(CheckParameters, Access.ANYONE)
def check_parameters(connection: StoreConnection, principal: Principal, request: CheckParameters) -> None:
    missing, known = list(request.query.filters.where), set[str]()
    if not missing:
        return
    for selection in read_selected_steps(connection, request.query):
        known.update(selection.detail.sweep.names)
        # A parameter whose name is reserved, such as `index`, is stored with a trailing underscore.
        if not (missing := [name for name in missing if known.isdisjoint((name, name + "_"))]):
            return
    raise NotFoundError(f"--where: {make_unknown_name_error('parameter', missing[0], known)}")


def _filter_recent(
    connection: StoreConnection, job_ids: Collection[int], live: bool, since: datetime | None
) -> list[int]:
    if job_ids and (live or since):
        # Live jobs are read first, so that a job that ends in between is in one of the two lists.
        live_ids = jobs.list_live_jobs(connection)
        ended_ids = indexes.find_jobs_ended_since(connection, since) if since else []
        if ended_ids is not None:
            return sorted({*live_ids, *ended_ids}.intersection(job_ids))
    return sorted(job_ids)


@handles(FindJobs, Access.ANYONE)
def find_jobs(connection: StoreConnection, principal: Principal, request: FindJobs) -> list[int]:
    job_ids: set[int] = set()
    for owner in lookup.list_owners(connection, request.user or principal.name):
        if not request.names:
            job_ids.update(jobs.list_owned_jobs(connection, owner))
        for name in request.names:
            job_ids.update(jobs.find_jobs_by_name(connection, owner, name))
    recent_ids = _filter_recent(connection, job_ids, request.live, request.since)
    if request.ended_count and (ended_ids := job_ids.difference(recent_ids)):
        # The jobs that the capped stream no longer has are ordered by id.
        ordered_ids = dict.fromkeys([*indexes.list_ended_jobs(connection), *sorted(ended_ids, reverse=True)])
        recent_ids += [job_id for job_id in ordered_ids if job_id in ended_ids][: request.ended_count]
    return sorted(recent_ids)


@handles(ListJobNames, Access.ANYONE)
def list_job_names(
    connection: StoreConnection, principal: Principal, request: ListJobNames
) -> dict[int, str]:
    owners = lookup.list_owners(connection, request.user or principal.name)
    names = {job_id: name for owner in owners for name, job_id in jobs.list_job_names(connection, owner)}
    return {
        job_id: names[job_id] for job_id in _filter_recent(connection, names, request.live, request.since)
    }
