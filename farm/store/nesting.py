"""Reports which jobs a task submits and waits for. Those jobs may use the waiting task's slot."""

import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import batched

from farm.errors import UnreachableError
from farm.model.job.parent import ParentTask
from farm.store.connection import StoreConnection, disable_retries
from farm.store.schema import functions

_REPORT_INTERVAL = 1.0
_JOBS_PER_REQUEST = 500


def _send_report(
    connection: StoreConnection, parent: ParentTask, job_ids: Iterable[int], *, waiting: bool
) -> None:
    for children in list(batched(job_ids, _JOBS_PER_REQUEST, strict=False)) or [()]:
        functions.REPORT_NESTING.call(
            connection,
            {
                "node": parent.node,
                "runner": parent.runner,
                "owner": parent.owner,
                "waiting": waiting,
                "children": children,
            },
        )


def report_submission(connection: StoreConnection, parent: ParentTask | None, job_id: int) -> None:
    """Register `job_id` as a child of `parent`, unless that is None."""
    if parent:
        # The job exists, so its submitter must get the id. Waiting for the job registers it again.
        with suppress(UnreachableError):
            _send_report(connection, parent, [job_id], waiting=False)


class WaitReporter:
    """Tells the store that `parent` is waiting. It does nothing if `parent` is None."""

    def __init__(self, connection: StoreConnection, parent: ParentTask | None) -> None:
        self._connection, self._parent = connection, parent
        self._due_at = 0.0

    def report_wait(self, job_ids: Iterable[int] = ()) -> None:
        """Report a wait for the task's children and `job_ids`. The report expires after five seconds."""
        if self._parent and (now := time.monotonic()) >= self._due_at:
            with suppress(UnreachableError), disable_retries():
                _send_report(self._connection, self._parent, job_ids, waiting=True)
                self._due_at = now + _REPORT_INTERVAL
