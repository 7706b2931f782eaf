"""Checks for a submission that came through the socket, whose sender may not have used farm's parsers."""

import math
from hashlib import sha256

from farm.errors import InputError, RefusedError
from farm.model import limits
from farm.model.command.launch import Launch
from farm.model.job.options import OPTIONS, SCHEDULING_OPTIONS, parse_options
from farm.model.job.scheduling import format_option_value
from farm.model.job.spec import DEPENDENCY_OPTIONS, JobSpec, StepSpec, check_steps
from farm.model.selectors import parse_selector
from farm.model.values import prefix_errors, quote_value
from farm.service import lookup
from farm.service.access import Principal
from farm.service.authorization import require_job_access
from farm.store.connection import StoreConnection
from farm.store.sharing import count_live_jobs


def _require_valid(condition: object, field: str) -> None:
    if not condition:
        raise InputError(f"malformed submission: invalid {field}")


def _reparse_options(step: StepSpec) -> None:
    """Replace each requested option by the result of its parser, which enforces its type and range."""
    for name, value in step.requested.items():
        _require_valid(name in SCHEDULING_OPTIONS, f"option {quote_value(name)}")
        try:
            with prefix_errors(name):
                step.requested[name] = OPTIONS[name].parse(format_option_value(name, value))
        except InputError:
            raise
        except TypeError, ValueError, AttributeError, LookupError, ArithmeticError:
            raise InputError(f"malformed submission: invalid value of {name}") from None


def _check_launch(launch: Launch, spec: JobSpec) -> None:
    # Blobs are shared between jobs, so a digest without its content would read another job's blob.
    script_digest = None if launch.script is None else sha256(launch.script).hexdigest()
    _require_valid(launch.script_digest == script_digest, "script_digest")
    _require_valid(
        {launch.stdin_digest, *launch.input_digests.values()} <= {None, *spec.inputs}, "input digest"
    )
    _require_valid(launch.command or launch.shell is not None or launch.script is not None, "command")
    _require_valid(launch.calls is None or len(spec.steps) == 1, "step of calls")


def _check_spec(spec: JobSpec) -> None:
    check_steps({step.name: {} for step in spec.steps})
    parse_options({"name": spec.name, "key": spec.key, "labels": spec.labels})
    _require_valid(0 <= spec.umask <= 0o777, "umask")
    _require_valid(0 < spec.hook_time <= limits.DURATION_SECONDS, "hook_time")
    _require_valid(sum(len(step.sweep) for step in spec.steps) <= limits.TASKS_PER_JOB, "task count")
    for launch in filter(None, (spec.node_prepare, spec.node_release, *(step.launch for step in spec.steps))):
        _check_launch(launch, spec)
    earlier_names: set[str] = set()
    for step in spec.steps:
        _require_valid(step.name not in earlier_names and len(step.sweep), "step")
        _require_valid(step.begin is None or (math.isfinite(step.begin) and 0 <= step.begin < 2**37), "begin")
        parse_options({"canary": step.canary})
        _reparse_options(step)
        for dependency in step.dependencies:
            _require_valid(dependency.option in DEPENDENCY_OPTIONS, "dependency option")
            _require_valid(not dependency.sibling or dependency.target in earlier_names, "order of steps")
        earlier_names.add(step.name)


def check_untrusted_spec(connection: StoreConnection, principal: Principal, spec: JobSpec) -> None:
    """Raise InputError if `spec` is malformed, and PermissionDeniedError if it uses private data."""
    _check_spec(spec)
    for dependency in (each for step in spec.steps for each in step.dependencies):
        # Pairing tasks compares their parameters, and its errors quote them.
        if dependency.option.startswith("after_each") and not dependency.sibling:
            job_ids, _ = lookup.resolve_selector(
                connection, parse_selector(dependency.target), principal.name
            )
            require_job_access(connection, principal, job_ids)


def check_queue_limit(connection: StoreConnection, principal: Principal, new_job_count: int) -> None:
    """Raise RefusedError if `new_job_count` more jobs would exceed the principal's limit."""
    live_count = count_live_jobs(connection, principal.name)
    if live_count + new_job_count > limits.USER_LIVE_JOBS:
        raise RefusedError(
            f"you have {live_count:,} unfinished jobs, and a user may have {limits.USER_LIVE_JOBS:,}:"
            " wait for some, or submit many tasks as one sweep"
        )
