"""Converting a single-account farm to a shared one, and the count that limits a user's queue."""

from itertools import batched

from farm.errors import RefusedError
from farm.model.accounts import find_uid
from farm.store import jobs
from farm.store.connection import ScriptError, StoreConnection
from farm.store.schema import functions

_JOBS_PER_SCRIPT = 500


def share_farm(connection: StoreConnection) -> None:
    """Give each job the uid of the account that has its owner's name, and set the shared mode.

    A job whose owner has no account gets no uid, so only administrators can access it.
    """
    connection.refresh()
    if connection.is_shared:
        return
    for owner in jobs.list_owners(connection):
        if (uid := find_uid(owner)) is not None:
            for job_ids in batched(jobs.list_owned_jobs(connection, owner), _JOBS_PER_SCRIPT, strict=False):
                functions.SHARE_FARM.call(connection, {"uid": uid, "jobs": list(job_ids)})
    try:
        functions.SHARE_FARM.call(connection, {})
    except ScriptError as error:
        raise RefusedError(
            f"node {error.detail} would run every user's tasks under one account: stop it with"
            f" `farm node stop {error.detail}`, convert the farm, and start the node again as root"
        ) from None
    connection.refresh()


def count_live_jobs(connection: StoreConnection, owner: str) -> int:
    """Return the number of an owner's jobs that have not ended."""
    return int(connection.execute_command("ZINTERCARD", 2, "farm:active_jobs", f"farm:jobs:{owner}"))
