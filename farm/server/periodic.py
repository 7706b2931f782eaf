"""Run periodic jobs, each in its own thread, so that a slow job delays no other."""

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple

from farm.errors import FarmError
from farm.server.context import ServerContext

log = logging.getLogger(__name__)

_ELECTION_POLL_SECONDS = 0.25


class PeriodicJob(NamedTuple):
    """A function that the server calls every `interval` seconds."""

    name: str
    interval: float
    run: Callable[[ServerContext], object]
    leader_only: bool = True


def start_periodic_job(context: ServerContext, job: PeriodicJob) -> None:
    """Run `job` in a daemon thread until the server stops."""
    threading.Thread(target=_repeat_job, args=(context, job), name=job.name, daemon=True).start()


def _repeat_job(context: ServerContext, job: PeriodicJob) -> None:
    last_error = None
    while not context.stopping.is_set():
        if job.leader_only and not context.is_leader:
            context.stopping.wait(_ELECTION_POLL_SECONDS)
            continue
        try:
            job.run(context)
            last_error = None
        except Exception as error:
            if str(error) != last_error:
                log.warning("%s: %s", job.name, error, exc_info=not isinstance(error, FarmError | OSError))
            last_error = str(error)
        context.stopping.wait(job.interval)
