"""The contracts of the requests that submit, select, read and change jobs."""

import os
from dataclasses import replace
from datetime import timedelta

import pytest

import farm
from farm.client.submission import prepare_submission
from farm.model.job.parent import ParentTask
from farm.model.records import Change
from farm.protocol.changes import ChangeTasks
from farm.protocol.jobs import GetProgress, ListHookAttempts, ListJobs, ListTasks
from farm.protocol.nesting import ReportWait
from farm.protocol.reports import (
    ExplainTasks,
    GetUsage,
    ListCanarySteps,
    ListFailures,
    ListForecasts,
    ListLeftovers,
)
from farm.protocol.selection import CheckParameters, FindJobs, ListJobNames, ResolveSelectors
from farm.protocol.steps import GetHookCommands, GetTableChunk, ListSteps
from farm.protocol.submission import PreviewJob, SubmitJobs
from farm.protocol.waiting import WaitForTasks, WatchEvents
from tests.contract.transports import covers


@covers(SubmitJobs, PreviewJob, ListJobs, ListTasks)
def test_a_job_belongs_to_the_principal_and_keeps_undecodable_text(api):
    value = os.fsdecode(b"caf\xe9")
    spec = farm.JobSpec.single(["echo", "{name}"], grid={"name": [value]}, array="1-5:2", mem="1G", key="k")
    [preview] = api.preview(spec)
    assert (preview.total, preview.first.argv, preview.terms.mem) == (3, ["echo", value], 2**30)
    job = api.submit_spec(spec)
    assert (job.status().owner, api.submit_spec(spec).id) == ("alice", job.id)
    assert [(task.index, task.params) for task in job.tasks()] == [(i, {"name": value}) for i in (1, 3, 5)]


def test_an_input_with_a_false_digest_is_refused(api):
    spec = replace(farm.JobSpec.single(["true"]), inputs={"0" * 64: b"data"})
    with pytest.raises(farm.InputError, match="digest"):
        api.transport.send(SubmitJobs([prepare_submission(api.transport, spec)]))
    assert api.select().job_ids == []


@covers(ResolveSelectors, CheckParameters, FindJobs, ListJobNames)
def test_names_resolve_among_the_jobs_of_the_principal(api, connect):
    ours, theirs = (each.submit(["true"], name="sweep", array="1-9") for each in (api, connect("bob")))
    assert api.select("sweep").job_ids == api.find_jobs(names=["sweep"]).job_ids == [ours.id]
    assert api.find_jobs("all", lambda name: name == "sweep", live=True).job_ids == [ours.id, theirs.id]
    assert [task.index for task in api.select("sweep.2-6:2").tasks()] == [2, 4, 6]
    with pytest.raises(farm.NotFoundError, match="parameter"):
        ours.filter(where="rate=1").check_parameters()


@covers(ListSteps, GetTableChunk, GetHookCommands, ListHookAttempts)
def test_steps_fetch_only_their_own_table_chunks(api):
    values = [f"value-{number}" for number in range(1000)]
    job = api.submit(["echo", "{name}"], grid={"name": values}, cpus=2, node_prepare="true")
    [step] = job.steps()
    assert (step.terms.cpus, step.sweep.get_point(999)) == (2, (1000, {"name": "value-999"}))
    assert (job.get_hook_commands(), job.hooks()) == ({"prepare": "true"}, [])
    [digest] = step.sweep.to_dict()[1]
    with pytest.raises(farm.NotFoundError, match="no table chunk"):
        api.transport.send(GetTableChunk(api.submit(["true"]).id, "main", digest))


@covers(ChangeTasks, GetProgress)
def test_changes_report_how_many_tasks_they_affected(api):
    job = api.submit(["true"], array="1-4", hold=True)
    assert job.alter(time=timedelta(minutes=2), group="a|b") == Change(1, 4)
    assert (job.steps()[0].terms.time, job.steps()[0].terms.groups) == (120, (("a", "b"),))
    assert api.select(f"{job}.1-3").cancel() == Change(1, 3)
    assert job.progress().counts == {"held": 1, "cancelled": 3}
    with pytest.raises(farm.InputError, match="cpus"):
        api.transport.send(ChangeTasks(job.query, "alter", options={"cpus": -1}))


@covers(WaitForTasks, WatchEvents)
def test_a_wait_times_out_or_returns_the_final_progress(api, simulate):
    job = api.submit(["true"], array="1-2")
    with pytest.raises(farm.WaitTimeoutError):
        job.wait(timeout=0)
    simulate().run_all()
    assert job.wait().counts == {"succeeded": 2}
    assert [(event.index, event.state) for event in job.events(follow=True)] == [
        (1, "succeeded"),
        (2, "succeeded"),
        (None, "succeeded"),
    ]


@covers(ReportWait)
def test_a_wait_report_from_an_unknown_runner_changes_nothing(api):
    job = api.submit(["true"])
    assert api.transport.send(ReportWait(ParentTask("n1", "runner"))) is None
    assert job.status().state == "queued"


@covers(ListFailures, ExplainTasks, GetUsage, ListLeftovers)
def test_reports_summarize_failed_tasks(api, simulate):
    job = api.submit(["false"], array="1-2")
    simulate().run_all(lambda *_: "exit")
    [group], [usage], [line] = job.failures(), job.usage(since="1d"), job.why()
    assert (group.count, group.retry, group.examples[0].index) == (2, f"farm retry {job}", 1)
    assert (usage.key, usage.failed) == ("alice", 2)
    assert line.startswith(f"{job}: 2 failed")
    assert api.transport.send(ListLeftovers(job.query)) == []


@covers(ListForecasts, ListCanarySteps)
def test_a_step_has_a_forecast_once_its_canary_has_succeeded(api, simulate):
    job = api.submit(["true"], array="1-5", canary=1)
    assert (api.transport.send(ListCanarySteps(job.query)), job.forecasts()) == ([(job.id, "main")], [])
    simulate().claim().commit("succeeded")
    assert [(forecast.canaries, forecast.tasks) for forecast in job.forecasts()] == [(1, 4)]
