"""Handlers of `farm.protocol.reports`."""

from farm.model.records import Task, Usage
from farm.protocol.reports import (
    ExplainTasks,
    FailureGroup,
    Forecast,
    GetUsage,
    ListCanarySteps,
    ListFailures,
    ListForecasts,
    ListLeftovers,
)
from farm.service.dispatch import Access, Principal, handles
from farm.service.selection_reader import read_selected_jobs, read_selected_steps
from farm.store.connection import StoreConnection
lazy from farm.service.accounting import sum_usage
lazy from farm.service.explanations import explain_job
lazy from farm.service.failures import group_failures
lazy from farm.service.forecast import forecast_step
lazy from farm.service.pools import explain_pools


@handles(ListFailures, Access.OWNER)
def list_failures(
    connection: StoreConnection, principal: Principal, request: ListFailures
) -> list[FailureGroup]:
    return group_failures(read_selected_steps(connection, request.query))


@handles(ListForecasts, Access.ANYONE)
def list_forecasts(
    connection: StoreConnection, principal: Principal, request: ListForecasts
) -> list[Forecast]:
    return list(filter(None, map(forecast_step, read_selected_steps(connection, request.query))))


@handles(ListCanarySteps, Access.ANYONE)
def list_canary_steps(
    connection: StoreConnection, principal: Principal, request: ListCanarySteps
) -> list[tuple[int, str]]:
    return [
        (selection.job.status.job, selection.step.status.name)
        for selection in read_selected_steps(connection, request.query)
        if selection.step.canaries and not selection.job.status.final
    ]


@handles(ListLeftovers, Access.ANYONE)
def list_leftovers(
    connection: StoreConnection, principal: Principal, request: ListLeftovers
) -> list[tuple[Task, int]]:
    leftovers = []
    for selection in read_selected_steps(connection, request.query):
        if selection.step.leftover_task_count:
            # A successful task has a message only if processes of it were terminated.
            tasks = selection.read_tasks(with_attempts=False)
            affected = (task for task in tasks if task.state == "succeeded" and task.message)
            if first := next(affected, None):
                leftovers.append((first, 1 + sum(1 for _ in affected)))
    return leftovers


@handles(ExplainTasks, Access.OWNER)
def explain_tasks(connection: StoreConnection, principal: Principal, request: ExplainTasks) -> list[str]:
    selected = read_selected_jobs(connection, request.query.job_parts, request.query.filters)
    lines: list[str] = []
    for job, selections in selected:
        lines += explain_job(job, selections)
        for selection in selections:
            if selection.count_states().get("queued"):
                pool_lines = explain_pools(connection, principal, selection.step.id)
                lines += (f"{selection.step.selector}: {line}" for line in pool_lines)
    return lines


@handles(GetUsage, Access.ANYONE)
def get_usage(connection: StoreConnection, principal: Principal, request: GetUsage) -> list[Usage]:
    return list(sum_usage(connection, request))
