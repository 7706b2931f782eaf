"""Handlers for the requests of `farm.Executor`."""

from contextlib import nullcontext
from dataclasses import replace

from farm.errors import NotFoundError, RefusedError
from farm.model.records import Task
from farm.model.sweep.axes import group_into_ranges
from farm.protocol.calls import (
    AddCalls,
    CallJob,
    CallResults,
    CallsDeferredError,
    FindCalls,
    JobCancelledError,
    JobClosedError,
    ReadCallResults,
    RenewSubmitter,
    WithdrawCalls,
)
from farm.protocol.query import WHOLE_JOB, Filters
from farm.service.dispatch import Access, Principal, handles
from farm.service.selection_reader import read_selected_jobs
from farm.store import calls
from farm.store.connection import StoreConnection, StoreIdentityError, disable_retries


def _open_step(connection: StoreConnection, job: CallJob) -> calls.CallStep:
    return calls.CallStep(connection, job.job_id, job.token)


@handles(AddCalls, Access.OWNER)
def add_calls(connection: StoreConnection, principal: Principal, request: AddCalls) -> None:
    step = _open_step(connection, request.job)
    try:
        step.add_calls(request.first_ordinal, request.payloads, request.shared_values)
    except calls.JobClosedError as error:
        raise (JobCancelledError if error.cancelled else JobClosedError)(str(error)) from None
    except StoreIdentityError:
        raise
    except RefusedError as error:
        raise CallsDeferredError(str(error)) from None


@handles(RenewSubmitter, Access.OWNER)
def renew_submitter(connection: StoreConnection, principal: Principal, request: RenewSubmitter) -> float:
    return _open_step(connection, request.job).renew_submitter(
        request.released_fields,
        request.collected_position,
        accepts_calls=request.accepts_calls,
        done=request.is_finished,
    )


@handles(WithdrawCalls, Access.OWNER)
def withdraw_calls(connection: StoreConnection, principal: Principal, request: WithdrawCalls) -> None:
    with nullcontext() if request.retry else disable_retries():
        _open_step(connection, request.job).withdraw_calls(request.ordinals)


@handles(ReadCallResults, Access.OWNER)
def read_call_results(
    connection: StoreConnection, principal: Principal, request: ReadCallResults
) -> CallResults:
    step = replace(_open_step(connection, request.job), parent=request.parent)
    return CallResults(*step.read_results(request.position, request.timeout))


@handles(FindCalls, Access.OWNER)
def find_calls(connection: StoreConnection, principal: Principal, request: FindCalls) -> list[Task]:
    with nullcontext() if request.retry else disable_retries():
        for _, steps in read_selected_jobs(connection, {request.job_id: [WHOLE_JOB]}, Filters()):
            for step in steps:
                ordinals = [ordinal for ordinal in request.ordinals if ordinal < step.step.status.total]
                ranges = list(group_into_ranges(ordinals))
                return list(
                    replace(
                        step, explicit_ordinals=ranges, filters=Filters(states=request.states)
                    ).read_tasks()
                )
    raise NotFoundError(f"job {request.job_id} has been purged")
