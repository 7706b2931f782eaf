"""The handler of `farm.protocol.reuse`."""

from farm.protocol.reuse import FindReuseCandidates, StepCandidates
from farm.service import binding, reuse_search
from farm.service.dispatch import Access, Principal, handles
from farm.store import settings
from farm.store.connection import StoreConnection
from farm.store.submission import find_job_by_key
lazy from farm.service.submission_checks import check_untrusted_spec


@handles(FindReuseCandidates, Access.ANYONE)
def find_reuse_candidates(
    connection: StoreConnection, principal: Principal, request: FindReuseCandidates
) -> list[StepCandidates]:
    spec = request.submission.spec
    if principal.uid is not None:
        check_untrusted_spec(connection, principal, spec)
    if find_job_by_key(connection, spec, principal.name):
        return []
    connection.refresh()
    steps = binding.bind_steps(connection, spec, settings.get_cached_config(connection)[1], principal.name)
    return reuse_search.find_candidates(connection, request.submission, steps, principal.name)
