"""Helpers shared by qsub and sbatch."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from farm import Client, Job
from farm.dialects.commands import print_notice
from farm.dialects.site import Site
from farm.errors import InputError
from farm.model.job.context import get_current_directory
from farm.model.job.spec import JobSpec
from farm.model.records import Task
from farm.model.values import quote_value
lazy from farm.display.steps import write_preview


def submit_job(site: Site, spec: JobSpec) -> Job:
    """Submit `spec` and print its warnings."""
    job = site.client.submit_spec(spec)
    for warning in job.warnings:
        print_notice(warning)
    return job


def submit_and_wait(
    site: Site, spec: JobSpec, format_output: Callable[[int], str | None], *, wait: bool
) -> int:
    """Submit `spec` and print `format_output(job_id)`. With `wait`, return the highest task exit code."""
    job = submit_job(site, spec)
    if line := format_output(job.id):
        print(line, flush=True)
    if not wait or job.wait().succeeded:
        return 0
    failed = job.filter(state="failed").tasks()
    return max(map(get_exit_code, failed), default=1)


def require_suitable_node(site: Site, spec: JobSpec, summary: str) -> None:
    """Raise InputError, starting with `summary`, if no registered node could ever run the job."""
    if not site.has_suitable_node(site.client.preview(spec)[0].terms):
        raise InputError(
            f"{summary}: no node that the job may use has the CPUs, memory, GPUs and resources that it "
            "requests; `farm nodes` lists the nodes"
        )


def print_preview(site: Site, spec: JobSpec) -> None:
    """Print the same preview as `farm submit --dry-run`."""
    write_preview(spec, site.client.preview(spec))


def get_exit_code(task: Task) -> int:
    """Return the exit code for a command that waited for `task`. It is 0 only if the task succeeded."""
    return 0 if task.state == "succeeded" else (task.state == "failed" and task.exit_code) or 1


def get_username() -> str:
    """Return the submitter's user name."""
    return Client().owner


def strip_host_prefix(path: str) -> str:
    """Remove the `host:` prefix from a qsub path, and expand `~`."""
    return os.path.expanduser(re.sub(r"^[\w.-]*:", "", path))


def get_origin_variables(prefix: str) -> dict[str, str]:
    """Return the `SGE_O_*` or `PBS_O_*` variables, which describe the submission environment."""
    names = ("HOME", "PATH", "SHELL", "TZ", "LANG", "MAIL")
    values = {name: os.environ[name] for name in names if name in os.environ}
    values |= {"LOGNAME": get_username(), "HOST": os.uname().nodename, "WORKDIR": get_current_directory()}
    return {prefix + name: value for name, value in values.items()}


def parse_date_time(text: str | None) -> datetime | str | None:
    """Parse the value of `qsub -a`, which has the form `[[[[CC]YY]MM]DD]hhmm[.SS]`."""
    if text is None:
        return None
    digits, _, seconds = text.partition(".")
    if re.fullmatch(r"([0-9]{2}){2,6}(\.[0-9]{2})?", text):
        if len(digits) == 4:
            return f"{digits[:2]}:{digits[2:]}:{seconds or '00'}"
        now = datetime.now()
        # A day without a month means its next occurrence, which can be two months ahead.
        for month_offset in range(int(digits[:2]) < now.day, 3) if len(digits) == 6 else [0]:
            year, month = divmod(now.year * 12 + now.month - 1 + month_offset, 12)
            prefix = f"{year}{month + 1:02}"[: 12 - len(digits)]
            with suppress(ValueError):
                return datetime.strptime(prefix + digits + (seconds or "00"), "%Y%m%d%H%M%S")
    raise InputError(f"-a {quote_value(text)} is not a time; write [[CC]YY]MMDDhhmm[.SS]")
