"""The handler of `farm.protocol.changes`, which turns a query into the targets of a store operation."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from farm.errors import InputError, RefusedError
from farm.model.config import Config
from farm.model.job.option_parsers import parse_signal
from farm.model.job.scheduling import SchedulingOptions, apply_alterations, resolve_scheduling
from farm.model.quotas import apply_quota, get_quota
from farm.model.records import Change
from farm.protocol.changes import Action, ChangeTasks
from farm.service.audit import record_action
from farm.service.changes_extension import count_extensions, get_extended_limit
from farm.service.dispatch import Access, Principal, handles
from farm.service.selection_reader import StepSelection, read_selected_steps
from farm.store import operations, settings
from farm.store.connection import StoreConnection
from farm.store.operations import Target
from farm.store.schema.records import Signal
lazy from farm.service.result_reader import ResultReader

_UNSTARTED_STATES = frozenset({"held", "waiting", "queued"})
_AFFECTED_STATES = {
    "cancel": _UNSTARTED_STATES | {"running", "unknown"},
    "hold": frozenset({"waiting", "queued"}),
    "release": frozenset({"held"}),
    "retry": frozenset({"failed"}),
    "alter": _UNSTARTED_STATES,
    "requeue": frozenset({"running"}),
    "signal": frozenset({"running"}),
}


def _count_affected(action: Action, selection: StepSelection) -> int:
    states = _AFFECTED_STATES[action]
    if action == "retry":
        states = selection.filters.states or states
        if selection.step.prepare_failed:
            states |= {"skipped"}
    return sum(count for state, count in selection.count_states().items() if state in states)


def _validate_action(action: Action, selection: StepSelection) -> None:
    states, job_id, step = selection.filters.states, selection.job.status.job, selection.step
    if action == "retry" and step.calls and _count_affected(action, selection):
        raise RefusedError(
            f"job {job_id} is Python calls, whose futures have their outcomes:"
            " submit them again, or give the Executor retries="
        )
    if action == "retry" and not states <= {"failed", "succeeded"}:
        if "cancelled" in states:
            raise RefusedError("cancelled work is never retried: submit it again with `farm resubmit`")
        raise InputError(
            "only failed and succeeded tasks are retried; skipped ones follow their dependencies"
        )
    if action == "requeue" and not selection.detail.terms.rerun:
        raise RefusedError(f"job {job_id} was submitted never to be rerun: submit it again")
    if selection.has_all_points and not states:
        return
    if action == "hold" and step.status.canary and "held" in selection.count_states():
        # The store cannot distinguish this hold from the one that the canaries' success releases.
        raise RefusedError(
            f"{step.selector} is waiting for its canaries: hold all of it, or a part once they have run"
        )
    if action == "alter":
        whole_step = selection.with_ordinals([range(step.status.total)])
        # The selection is counted first, so that a task that starts in between cannot cause a refusal.
        if 0 < _count_affected(action, selection) < _count_affected(action, whole_step):
            raise RefusedError(
                f"a step's tasks share their scheduling options: alter all of {step.selector},"
                " or submit some as a new job"
            )


def _select_tasks(connection: StoreConnection, request: ChangeTasks) -> Iterator[StepSelection]:
    selections = read_selected_steps(connection, request.query)
    return ResultReader(selections).select_matching(request.conditions) if request.conditions else selections


def _has_alterations(request: ChangeTasks) -> bool:
    return bool(request.options) or request.begin is not None


def _build_revision(
    selection: StepSelection, request: ChangeTasks, config: Config, principal: Principal
) -> tuple[SchedulingOptions, dict[str, Any]]:
    requested = apply_alterations(selection.detail.requested, **request.options)
    scheduling, owner = resolve_scheduling(requested, config), selection.job.status.owner
    # On a shared farm, an administrator may give a job more priority than its owner's quota allows.
    quota = get_quota(config.quotas, owner)
    if selection.connection.is_shared and principal.is_admin:
        quota = replace(quota, priority=None) if "priority" in requested else quota
    elif "priority" in requested and scheduling.priority <= selection.detail.terms.priority:
        quota = replace(quota, priority=None)
    return apply_quota(scheduling, requested, quota, owner), requested


def _build_targets(
    connection: StoreConnection,
    request: ChangeTasks,
    config: Config,
    principal: Principal,
    owners: dict[int, str],
) -> Iterator[Target]:
    """Yield the operation's targets, and add the owner of each job that it will change to `owners`."""
    for selection in _select_tasks(connection, request):
        _validate_action(request.action, selection)
        extended_count = count_extensions(selection, request, config, principal)
        if selection.step.open or extended_count or _count_affected(request.action, selection):
            owners[selection.job.status.job] = selection.job.status.owner
        scheduling = None
        if _has_alterations(request):
            if _count_affected(request.action, selection):
                revision = _build_revision(selection, request, config, principal)
                scheduling = operations.stage_revision(connection, selection.detail, *revision)
            elif not extended_count:
                continue
        # The store evaluates state filters atomically when it applies the operation. It cannot evaluate
        # filters on attempts, and does not distinguish unknown from running.
        ranges: Iterable[range] | None = None
        if selection.filters.need_attempts or "unknown" in selection.filters.states:
            ranges = selection.read_ordinals()
        elif not selection.has_all_points:
            ranges = selection.iter_points()
        yield Target(selection.step.id, ranges, selection.whole_job, scheduling)


def _count_changes(
    connection: StoreConnection, request: ChangeTasks, config: Config, principal: Principal
) -> Change:
    job_ids, task_count = set(), 0
    for selection in _select_tasks(connection, request):
        _validate_action(request.action, selection)
        affected_count = _count_affected(request.action, selection)
        if affected_count and _has_alterations(request):
            _build_revision(selection, request, config, principal)  # Raises if a limit forbids the options.
        if affected_count := affected_count + count_extensions(selection, request, config, principal):
            job_ids.add(selection.job.status.job)
            task_count += affected_count
    return Change(len(job_ids), task_count)


def _describe_request(request: ChangeTasks) -> str:
    values = request.options | {"begin": request.begin, "signal": request.signal}
    options = [f"{name}={value}" for name, value in values.items() if value is not None]
    return " ".join(options if request.query.is_whole_jobs else ["some tasks", *options])


@handles(ChangeTasks, Access.OWNER)
def change_tasks(connection: StoreConnection, principal: Principal, request: ChangeTasks) -> Change:
    action, has_alterations = request.action, _has_alterations(request)
    if action == "alter" and not has_alterations:
        raise InputError("there is nothing to alter: give an option such as --priority or --mem")
    if has_alterations:
        if action not in ("alter", "retry"):
            raise InputError(f"{action} takes no scheduling options")
        connection.refresh()
    signal = (
        Signal(number=parse_signal(request.signal), only=request.process_name) if action == "signal" else None
    )
    revision, config = settings.get_cached_config(connection)
    if request.dry_run:
        return _count_changes(connection, request, config, principal)
    states = request.query.filters.states or (_AFFECTED_STATES[action] if action == "retry" else frozenset())
    if "unknown" in states:
        states |= {"running"}
    owners: dict[int, str] = {}
    targets = _build_targets(connection, request, config, principal, owners)
    operation = operations.start_operation(
        connection,
        action,
        targets,
        states,
        revision if has_alterations else None,
        signal,
        request.begin,
        get_extended_limit(request),
    )
    record_action(connection, principal, action, _describe_request(request), owners)
    return operations.wait_for_confirmation(connection, operation, gone=request.wait_for_exit)
