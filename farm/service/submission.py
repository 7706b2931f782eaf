"""Handlers of `farm.protocol.submission`."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256

from farm.errors import FarmError, InputError, NotFoundError
from farm.model.config import Config
from farm.model.job.spec import JobSpec
from farm.model.records import StepPreview
from farm.model.selectors import format_step_selector
from farm.protocol.submission import PreviewJob, Submission, SubmitJobs, SubmittedJob
from farm.service.binding import bind_steps
from farm.service.dispatch import Access, Principal, handles
from farm.store import jobs, nesting, settings
from farm.store import submission as store
from farm.store.connection import StoreConnection
from farm.store.submission import BoundStep, Receipt, StaleConfigError
lazy from farm.model.accounts import find_uid
lazy from farm.service.notification_targets import check_targets
lazy from farm.service.placement import explain_placement
lazy from farm.service.reuse_search import apply_reuse
lazy from farm.service.submission_checks import check_queue_limit, check_untrusted_spec
lazy from farm.store.leadership import has_leader

_MAX_PLACEMENT_WARNINGS = 5


def _validate_submission(connection: StoreConnection, principal: Principal, submission: Submission) -> None:
    spec = submission.spec
    if principal.uid is not None:
        check_untrusted_spec(connection, principal, spec)
    if len(submission.programs) != len(spec.steps) + 2:
        raise InputError("the submission needs an entry in `programs` for each step and each hook")
    # Blobs are shared between jobs by digest, so a false digest would change another job's input.
    if any(sha256(content).hexdigest() != digest for digest, content in spec.inputs.items()):
        raise InputError("an input of the submission does not match its digest")


def _check_notifications(connection: StoreConnection, spec: JobSpec) -> tuple[JobSpec, list[str]]:
    """Validate the job's targets. Return the job without the undeliverable ones, and a warning."""
    if not spec.notify:
        return spec, []
    connection.refresh()
    config = settings.get_cached_config(connection)[1]
    undeliverable = check_targets(spec.notify, config, is_shared=connection.is_shared)
    warning = "no mail will be sent, since no mail server is configured (notifications.mail_server)"
    targets = [target for target in spec.notify if target not in undeliverable]
    return replace(spec, notify=targets), [warning] if undeliverable else []


def _bind_and_check(
    connection: StoreConnection, spec: JobSpec, config: Config, owner: str
) -> list[BoundStep]:
    """Bind a job's steps, and raise the errors that otherwise only the submit script would detect."""
    steps = bind_steps(connection, spec, config, owner)
    store.check_edges(steps)
    if missing := jobs.find_missing_jobs(
        connection, [edge.job for step in steps for edge in step.edges if edge.job]
    ):
        raise NotFoundError(f"there is no job {missing[0]} to wait for: `farm status` lists the jobs")
    return steps


def _describe_reuse(spec: JobSpec, steps: Sequence[BoundStep]) -> str:
    total = sum(len(step.spec.sweep) for step in steps)
    reused = sum(len(step.reused.entries) for step in steps)
    outdated = sum(step.reused.outdated for step in steps)
    suffix = f", {outdated:,} of them again because of changes upstream" if outdated else ""
    source = f"earlier jobs named {spec.name}"
    return f"reused {reused:,} of {total:,} tasks from {source}; {total - reused:,} to run{suffix}"


def _describe_placement(
    connection: StoreConnection, receipt: Receipt, steps: Sequence[BoundStep]
) -> list[str]:
    """Return a warning for each step that no known node can run."""
    warnings = []
    for number in receipt.unschedulable_steps[:_MAX_PLACEMENT_WARNINGS]:
        step = steps[number - 1]
        name = format_step_selector(receipt.job, step.spec.name, len(steps))
        warnings.append(
            f"job {name} {explain_placement(connection, f'{receipt.job}:{number}', step.scheduling)}"
        )
    return warnings


def _describe_unmatched_tasks(step: BoundStep) -> list[str]:
    """Return a warning for each `--after-each` target that has tasks which no task of `step` waits for."""
    return [
        f"step {step.spec.name} has no task that corresponds to {edge.pairing.unmatched}, of "
        + (f"job {edge.job}" if edge.job else f"step {edge.step_name}")
        + "; --group-by takes all points from upstream"
        for edge in step.edges
        if edge.pairing and edge.pairing.unmatched
    ]


def _describe_existing_job(job_id: int) -> SubmittedJob:
    return SubmittedJob(
        job_id, [f"job {job_id} already has this key, so nothing new was submitted"], existed=True
    )


def _get_owner_uid(connection: StoreConnection, principal: Principal) -> int | None:
    """Return the uid under which the principal's tasks run, or None on a single-account farm."""
    if not connection.is_shared:
        return None
    uid = find_uid(principal.name) if principal.uid is None else principal.uid
    if uid is None:
        raise InputError(
            f"a job on a shared farm needs an account, and this host has no user {principal.name!r}"
        )
    return uid


def _submit_job(connection: StoreConnection, submission: Submission, principal: Principal) -> SubmittedJob:
    spec, owner = submission.spec, principal.name
    # The key is checked first, since the job's dependencies may have been purged or its template changed.
    if existing_id := store.find_job_by_key(connection, spec, owner):
        return _describe_existing_job(existing_id)
    spec, warnings = _check_notifications(connection, spec)
    # The cached configuration saves a round trip. If it is stale, the first attempt fails and reloads it.
    for is_retry in (False, True):
        revision, config = settings.get_cached_config(connection)
        uid = _get_owner_uid(connection, principal)
        try:
            steps = bind_steps(connection, spec, config, owner)
            if spec.skip_done:
                steps = apply_reuse(connection, submission, steps, owner)
            receipt = store.submit_job(connection, spec, steps, owner, revision, submission.programs, uid)
            break
        except StaleConfigError, InputError:
            connection.refresh()
            if is_retry or connection.revision == revision:
                raise
    if receipt.existed:
        return _describe_existing_job(receipt.job)
    warnings += [_describe_reuse(spec, steps)] if spec.skip_done else []
    warnings += (warning for step in steps for warning in _describe_unmatched_tasks(step))
    warnings += _describe_placement(connection, receipt, steps)
    return SubmittedJob(
        receipt.job,
        warnings,
        completion_position=receipt.completion_position,
        lacks_server=bool(spec.notify) and not has_leader(connection),
    )


def _check_jobs(connection: StoreConnection, specs: Sequence[JobSpec], owner: str) -> None:
    connection.refresh()
    _, config = settings.get_cached_config(connection)
    specs_by_key: dict[str, JobSpec] = {}
    for spec in specs:
        _check_notifications(connection, spec)
        first = specs_by_key.setdefault(spec.key, spec) if spec.key else spec
        if first is not spec and first.compute_digest() != spec.compute_digest():
            raise InputError(f"two different jobs have the key {spec.key!r}: give each its own")
        if not store.find_job_by_key(connection, spec, owner):
            _bind_and_check(connection, spec, config, owner)


@handles(SubmitJobs, Access.ANYONE)
def submit_jobs(connection: StoreConnection, principal: Principal, request: SubmitJobs) -> list[SubmittedJob]:
    for submission in request.submissions:
        _validate_submission(connection, principal, submission)
    if not principal.is_admin:
        check_queue_limit(connection, principal, len(request.submissions))
    if len(request.submissions) > 1:
        _check_jobs(connection, [submission.spec for submission in request.submissions], principal.name)
    submitted: list[SubmittedJob] = []
    try:
        for submission in request.submissions:
            submitted.append(_submit_job(connection, submission, principal))
            nesting.report_submission(connection, request.parent, submitted[-1].job_id)
    except FarmError as error:
        error.submitted = tuple(job.job_id for job in submitted)
        raise
    return submitted


def _group_run_reasons(step: BoundStep) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for ordinal in range(len(step.spec.sweep)):
        if ordinal not in step.reused.entries:
            groups.setdefault(step.reused.run_reasons.get(ordinal, "it has no earlier run"), []).append(
                ordinal
            )
    return groups


def _preview_step(step: BoundStep, skip_done: bool) -> StepPreview:
    sweep, expand = step.spec.sweep, step.spec.launch.compile_invocation(0)
    first, last = (expand(*sweep.get_point(ordinal)) for ordinal in (0, len(sweep) - 1))
    run_reasons = _group_run_reasons(step) if skip_done else {}
    return StepPreview(
        step.spec.name,
        len(sweep),
        first,
        last,
        step.scheduling,
        len(step.reused.entries),
        run_reasons,
        _describe_unmatched_tasks(step),
    )


@handles(PreviewJob, Access.ANYONE)
def preview_job(connection: StoreConnection, principal: Principal, request: PreviewJob) -> list[StepPreview]:
    _validate_submission(connection, principal, request.submission)
    spec, config = request.submission.spec, Config()
    if not request.offline:
        connection.refresh()
        _, config = settings.get_cached_config(connection)
        store.find_job_by_key(connection, spec, principal.name)  # Raises if a different job has the key.
        _check_notifications(connection, spec)
    steps = _bind_and_check(connection, spec, config, principal.name)
    if spec.skip_done and not request.offline:
        steps = apply_reuse(connection, request.submission, steps, principal.name)
    return [_preview_step(step, spec.skip_done) for step in steps]
