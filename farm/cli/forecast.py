"""Print the forecasts from a job's canary tasks while a command waits for the job."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from farm.client.progress import ProgressLine
from farm.errors import FarmError
lazy from farm import Selection
lazy from farm.protocol.reports import ListCanarySteps

_POLL_INTERVAL_SECONDS = 0.5
_MAX_JOBS = 20


@contextmanager
def report_forecasts(selection: Selection, line: ProgressLine) -> Iterator[None]:
    """Print each step's forecast once, when its canaries succeed. Jobs that have already ended get none."""
    is_within_limit = len(selection.job_ids) <= _MAX_JOBS
    unreported = set(selection.transport.send(ListCanarySteps(selection.query)) if is_within_limit else ())
    finished = threading.Event()

    def print_new_forecasts() -> None:
        # The main thread retries or reports an outage of the store.
        with suppress(FarmError, OSError):
            for forecast in selection.forecasts():
                if (forecast.job, forecast.step) in unreported:
                    unreported.remove((forecast.job, forecast.step))
                    text = f"farm: job {forecast.selector}: {forecast}\n"
                    line.write_above(sys.stderr, text.encode())

    def poll_forecasts() -> None:
        while unreported and not finished.wait(_POLL_INTERVAL_SECONDS):
            print_new_forecasts()

    thread = threading.Thread(target=poll_forecasts, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
    thread.join()
    if unreported:
        print_new_forecasts()
