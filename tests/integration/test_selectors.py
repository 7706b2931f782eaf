"""Combinations of selectors, and the checks that precede a submission of several jobs."""

import pytest

import farm
from farm import JobSpec
from farm.store import submission


@pytest.fixture
def two_jobs(client):
    client.submit_steps({"align": {"shell": "a", "array": "1-3"}, "merge": {"shell": "b"}}, name="p1")
    client.submit(["true"], name="p2", array="1-9")


@pytest.mark.parametrize("selector", ["1.2", "1:align", "p1:merge"])
def test_job_lookup_refuses_a_step_or_task_selector(client, two_jobs, selector):
    with pytest.raises(farm.InputError, match="part of a job"):
        client.job(selector)


@pytest.mark.parametrize(
    "selectors", [("2", "1:aling"), ("1:align", "1:mrege"), ("1.1", "1.999"), ("2.5", "1.5"), ("1", "p*.10")]
)
def test_each_selector_must_match(client, two_jobs, selectors):
    with pytest.raises(farm.NotFoundError) as caught:
        client.select(*selectors)
    assert f"no task of {selectors[1]} matches" in str(caught.value)


def test_pattern_needs_only_one_match_and_filters_apply_afterwards(client, two_jobs):
    assert client.select("p*.9", "p*:merge").progress().total == 2
    client.select("1.1").hold()
    assert client.select("1:align", "2.1", state="held").progress().total == 1


def test_name_pattern_may_end_with_a_dot_and_digits(client):
    for name in "a-lr0.1", "a-lr0.5":
        client.submit(["true"], name=name, array="1-3")
    for pattern in "*-lr0.1", "a-*.1":
        assert (client.select(pattern).job_ids, client.select(pattern).is_whole_jobs) == ([1], True)
    assert [task.selector for task in client.select("a-*:main.1").tasks()] == ["1.1", "2.1"]


def test_a_dry_run_refuses_a_key_as_a_submission_does(client):
    client.submit(["true"], key="k")
    assert client.preview(JobSpec.single(["true"], key="k"))
    with pytest.raises(farm.FarmError, match="key"):
        client.preview(JobSpec.single(["false"], key="k"))


def test_ids_may_be_joined_by_commas(client, two_jobs):
    assert client.select("1,2").job_ids == client.select("1-1,2,").job_ids == [1, 2]
    assert [(task.job, task.index) for task in client.select("1,2.3").tasks()] == [(1, 3), (2, 3)]
    assert [task.index for task in client.select("2.1,2").tasks()] == [1, 2]
    with pytest.raises(farm.NotFoundError, match="there is no job 7"):
        client.select("1,7")
    for selector in ("p1,p2", "1.1,2.2"):
        with pytest.raises(farm.NotFoundError, match="commas join only ids"):
            client.select(selector)


def test_dependency_on_one_task_of_a_large_job_uses_little_memory(client, simulate):
    upstream = client.submit(["true"], array="1-100000000", hold=True)
    before = client.transport.connection.redis.info("memory")["used_memory"]
    downstream = client.submit(["true"], after=f"{upstream}.5")
    assert client.transport.connection.redis.info("memory")["used_memory"] < before + 2**20
    assert downstream.why() == [f"{downstream}: 1 waiting: for job {upstream}:main.5 (1 held)"]
    upstream.cancel()
    assert downstream.status().counts == {"skipped": 1}


def test_dependency_on_one_task_ignores_the_other_tasks(client, simulate):
    upstream = client.submit(["true"], array="1-9")
    downstream = client.submit(["true"], after=f"{upstream}.5")
    simulate().run_all(
        lambda claim, ordinal: "exit" if claim.job == upstream.id and ordinal != 4 else "succeeded"
    )
    assert downstream.status().state == "succeeded"


def test_keys_are_checked_before_the_first_of_several_is_submitted(client):
    held = client.submit(["c"], key="k")
    first = JobSpec.single(["a"], key="new")
    with pytest.raises(farm.RefusedError, match="belongs to job 1"):
        client.submit_many([first, JobSpec.single(["b"], key="k")])
    with pytest.raises(farm.InputError, match="two different jobs have the key"):
        client.submit_many([first, JobSpec.single(["b"], key="new")])
    assert client.select().job_ids == [held.id]


def test_partial_submission_error_lists_the_submitted_jobs(client, monkeypatch):
    submit = submission.submit_job

    def submit_then_mark_store_full(connection, *arguments):
        receipt = submit(connection, *arguments)
        connection.execute_command("SET", "farm:full", "the disk is full")
        return receipt

    monkeypatch.setattr(submission, "submit_job", submit_then_mark_store_full)
    with pytest.raises(farm.RefusedError, match="the disk is full") as caught:
        client.submit_many([JobSpec.single(["a"]), JobSpec.single(["b"])])
    assert list(caught.value.submitted) == client.select().job_ids == [1]


def test_key_finds_its_job_after_its_dependency_is_purged(client, simulate):
    client.submit(["true"], name="prep")
    job = client.submit(["true"], key="k", after="prep")
    simulate().run_all()
    assert client.purge("prep").jobs == [1]
    assert client.submit(["true"], key="k", after="prep").id == job.id


@pytest.mark.parametrize(
    ("time", "expected_options"), [("20m", " --time 40m"), ("45m", " --time 1h"), ("1h", "")]
)
def test_suggested_retry_command_respects_the_template_limit(client, simulate, time, expected_options):
    client.set_config("templates.default.limit.time", "1h")
    job = client.submit(["true"], time=time)
    simulate().run_all(lambda claim, ordinal: "timeout")
    assert [group.retry for group in job.failures()] == [f"farm retry {job}{expected_options}"]


def test_why_suggests_no_retry_after_cancellation(client, simulate):
    downstream = client.submit(["true"], after=client.submit(["false"]))
    simulate().run_all(lambda claim, ordinal: "exit")
    assert "its retry revives them" in downstream.why()[0]
    client.select("*").cancel()
    assert "no retry revives" in downstream.why()[0]


def test_selector_includes_step_main_in_a_job_with_several_steps(client, simulate):
    single_step_job = client.submit(["true"], array="3")
    job = client.submit_steps({"main": {"shell": "false"}, "other": {"shell": "true"}}, array="3")
    simulate().run_all(lambda claim, ordinal: "exit")
    assert not [warning for warning in job.warnings if "step name" in warning]
    selection, expected = client.select(single_step_job, job), ["1.3", "2:main.3", "2:other.3"]
    assert [task.selector for task in selection.tasks()] == expected
    assert [event.selector for event in selection.events() if event.index] == expected
    assert list(map(selection.results().format_selector, selection.results())) == expected
    assert [group.selector for group in selection.failures()] == ["1", "2:main", "2:other"]
    assert [client.select(each).progress().total for each in expected] == [1, 1, 1]
