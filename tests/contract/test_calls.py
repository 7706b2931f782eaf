"""The contract of `farm.protocol.calls`."""

import pickle

import pytest

from farm.client.executor.pool import build_call_job
from farm.client.executor.serialization import dump_function, dump_value
from farm.errors import NotFoundError
from farm.model.calls import INITIALIZER, INITIALIZER_FAILED, START, Payload
from farm.model.states import FINAL_STATES
from farm.protocol.calls import (
    AddCalls,
    CallJob,
    FindCalls,
    JobCancelledError,
    ReadCallResults,
    RenewSubmitter,
    WithdrawCalls,
)
from tests.contract.transports import covers
from tests.support.waiting import wait_until

TOKEN = "0123456789abcdef"


def submit_call_job(api, *, initializer=False):
    job = api.submit_spec(build_call_job({}, TOKEN, initializer))
    return job, CallJob(job.id, TOKEN)


def build_request(call_job, values, shared_values=()):
    """Return the request that adds a call of `abs` for each of `values`."""
    function, pickler = dump_function(abs)
    arguments = [dump_value((abs, (value,), {}), "the arguments", pickler)[0] for value in values]
    payloads = [Payload(function.digest, each) for each in arguments]
    return AddCalls(call_job, 0, payloads, {function.digest: function.content, **dict(shared_values)})


def read_first_results(transport, call_job):
    wait_until(lambda: transport.send(ReadCallResults(call_job, START, 0.2)).results, "a result")
    return transport.send(ReadCallResults(call_job, START))


@covers(AddCalls, ReadCallResults, RenewSubmitter)
def test_result_is_readable_until_released(api, transport, one_node):
    job, call_job = submit_call_job(api)
    transport.send(build_request(call_job, [-7]))
    response = read_first_results(transport, call_job)
    assert pickle.loads(response.results[0]) == (7, None)
    assert transport.send(ReadCallResults(call_job, response.position)).results == {}
    assert transport.send(RenewSubmitter(call_job, ["0"], response.position, False, True)) > 0
    assert transport.send(ReadCallResults(call_job, START)).results == {}
    assert job.wait(60).succeeded


@covers(AddCalls, WithdrawCalls, FindCalls)
def test_withdraw_cancels_only_given_calls(api, transport):
    job, call_job = submit_call_job(api)
    for _ in range(2):
        transport.send(build_request(call_job, [1, 2, 3]))
    assert job.status().total == 3
    transport.send(WithdrawCalls(call_job, [1], retry=False))
    [task] = transport.send(FindCalls(job.id, [0, 1, 2, 99], FINAL_STATES))
    assert (task.ordinal, task.state, task.attempts) == (1, "cancelled", ())


def test_failed_initializer_is_reported_by_code(api, transport, one_node):
    _, call_job = submit_call_job(api, initializer=True)
    transport.send(build_request(call_job, [1], {INITIALIZER: pickle.dumps((int, ("x",)))}))
    assert read_first_results(transport, call_job).results == {0: INITIALIZER_FAILED}


def test_cancelled_job_and_wrong_token_raise_distinct_errors(api, transport):
    job, call_job = submit_call_job(api)
    with pytest.raises(NotFoundError):
        transport.send(build_request(CallJob(job.id, "f" * 16), [1]))
    with pytest.raises(NotFoundError):
        transport.send(FindCalls(job.id + 1, [0], FINAL_STATES))
    job.cancel()
    with pytest.raises(JobCancelledError):
        transport.send(build_request(call_job, [1]))
