"""`farm run`."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import typer

from farm.cli.declaration import with_context_settings
from farm.cli.forecast import report_forecasts
from farm.cli.options import Options, with_options
from farm.cli.outcome import report_outcome
from farm.cli.selection import connect
from farm.cli.specification import CommandArguments, build_job_spec
from farm.cli.submit import DryRun, submit_spec
from farm.client.progress import ProgressLine
from farm.display.steps import write_preview
from farm.display.warnings import print_warning
from farm.errors import FarmError, MissingOutputError
from farm.model.job.options import OPTIONS
lazy from farm import Job
lazy from farm.model.records import Progress

_REDRAW_INTERVAL_SECONDS = 0.2


class _Interrupted(BaseException):
    """A signal was received. Like KeyboardInterrupt, it is not caught by `except Exception`."""


class _SignalHandler:
    """Raises _Interrupted on SIGINT, SIGTERM and SIGHUP.

    The first signal is deferred until `arm` is called, since a job can be cancelled only once its id is
    known.
    """

    def __init__(self) -> None:
        self.received = 0
        self._armed = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._handle_signal)

    def _handle_signal(self, number: int, _frame: FrameType | None) -> None:
        should_raise = self._armed or self.received
        self.received = number
        if number == signal.SIGHUP:
            # A closing terminal causes two SIGHUPs: one from the kernel and one from the shell.
            signal.signal(number, signal.SIG_IGN)
        if should_raise:
            raise _Interrupted

    def arm(self) -> None:
        self._armed = True
        if self.received:
            raise _Interrupted


@with_context_settings(allow_interspersed_args=False)
@with_options(OPTIONS.values())
def run_job(
    ctx: typer.Context, options: Options, arguments: CommandArguments = None, dry_run: DryRun = False
) -> None:
    """Submit a job, print its output, and exit with its outcome.

    The arguments are those of `farm submit`. Each task's output is printed without interleaving, stdout to
    stdout and stderr to stderr. Ctrl-C or SIGTERM cancels the job. After SIGHUP or a broken pipe, the job
    keeps running.

    Examples:
        farm run --array 1-100 -- echo hello {index}
        farm run --each samples.csv --cpus 4 align.sh {sample} {reads}
    """
    spec = build_job_spec(ctx, arguments, options)
    client = connect()
    if dry_run:
        write_preview(spec, client.preview(spec))
        return
    signals = _SignalHandler()
    try:
        job = submit_spec(client, spec)
    except _Interrupted:
        print_warning("interrupted while submitting; `farm status` shows whether the job exists")
        raise typer.Exit(128 + signals.received) from None
    detach_message = (
        f"job {job.id} runs on; `farm logs -f {job.id}` follows it and `farm cancel {job.id}` ends it"
    )
    try:
        signals.arm()
        progress = _follow_output(job)
    except _Interrupted:
        if signals.received == signal.SIGHUP:
            print_warning(detach_message)
        else:
            _cancel_job(job.id)
        raise typer.Exit(128 + signals.received) from None
    except OSError, FarmError:
        with suppress(FarmError):
            if not job.status().final:
                print_warning(detach_message)
        raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    report_outcome(job, progress)


def _follow_output(job: Job) -> Progress:
    """Copy the job's output to stdout and stderr until the job has ended."""
    streams = {"stdout": sys.stdout, "stderr": sys.stderr}
    missing_output_warning = None
    with ProgressLine(f"job {job.id}") as line, report_forecasts(job, line):
        try:
            with _refresh_progress(line, job):
                for output in job.output(streams=tuple(streams), follow=True):
                    line.write_above(streams[output.stream], output.data)
        except MissingOutputError as error:
            missing_output_warning = f"the output of job {job.id} is incomplete. For {error}"
        progress = job.wait(on_progress=line.draw)
    if missing_output_warning:
        print_warning(missing_output_warning)
    return progress


@contextmanager
def _refresh_progress(line: ProgressLine, job: Job) -> Iterator[None]:
    """Redraw `line` from another thread, since the main thread may block on output for a long time."""
    finished = threading.Event()

    def draw() -> None:
        while not finished.wait(_REDRAW_INTERVAL_SECONDS):
            # The main thread retries or reports an outage of the store.
            with suppress(FarmError):
                line.draw(job.progress())

    if line.visible:
        threading.Thread(target=draw, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _cancel_job(job_id: int) -> None:
    try:
        # The signal may have interrupted a request, so this uses a new connection.
        job = connect().job(job_id)
        job.cancel(wait=False)
        print_warning(f"cancelling job {job_id}; Ctrl-C again stops waiting for its processes to end")
        job.wait()
        print_warning(f"job {job_id} {job.status().state}")
    except _Interrupted:
        print_warning(f"no longer waiting; `farm status {job_id}` shows whether the job has ended")
