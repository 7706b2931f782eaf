"""Dependencies, changes, hooks and events on the real store, with the test deciding every outcome."""

import pytest

import farm
from farm.model.records import Change
from farm.store import jobs, operations
from farm.store.connection import StoreConnection
from tests.support.waiting import wait_until

TRUE = {"command": ["true"]}


def get_states(selection):
    return [task.state for task in selection.tasks()]


def fail_ordinals(job, *ordinals):
    return lambda claim, ordinal: "exit" if claim.job == job.id and ordinal in ordinals else "succeeded"


@pytest.fixture
def node(simulate):
    return simulate(slots=3)


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        ("succeeded", ["queued", "queued", "skipped", "queued"]),
        ("exit", ["skipped", "queued", "queued", "skipped"]),
        ("cancelled", ["skipped", "queued", "skipped", "skipped"]),
    ],
)
def test_dependency_result_is_same_before_and_after_upstream_ends(client, node, outcome, expected):
    def dependents():
        options = ("after", "after_any", "after_fail", "after_each")
        return [client.submit(["true"], array="1", **{option: parent}) for option in options]

    parent = client.submit(["true"], array="1")
    early = dependents()
    assert [job.status().state for job in early] == ["waiting"] * 4
    if outcome == "cancelled":
        parent.cancel()
    else:
        node.claim().commit(outcome, claim_next=False)
    for job, state in zip(early + dependents(), expected * 2, strict=True):
        (task,) = job.tasks()
        assert task.state == job.status().state == state
        assert state != "skipped" or "job 1" in task.message or "1:main" in task.message


@pytest.mark.parametrize(
    ("up", "down", "fails", "skipped"),
    [
        ({"array": "1-6"}, {"array": "1-6:2"}, 4, [3]),
        ({"array": "1-6:2"}, {"array": "1-6"}, 2, [3, 4]),
        ({"array": "1-6:2"}, {"array": "1-6:3"}, 2, [1, 4]),
        ({"array": "1-600:300"}, {"array": "1-600"}, 2, list(range(301, 601))),
        ({"grid": ["lr=0.1,0.2", "seed=1,2"]}, {"grid": "lr=2e-1,0.1"}, 3, [1]),
        ({"grid": "lr=0.1,0.2"}, {"grid": ["seed=1,2", "lr=0.1,0.2"]}, 1, [1, 3]),
    ],
)
def test_failure_skips_only_dependent_tasks_and_retry_requeues_them(client, node, up, down, fails, skipped):
    first = client.submit(["true"], **up)
    second = client.submit(["true"], **down, after_each=first, priority=-1)
    runner = node.claim()
    for ordinal in range(first.status().total):
        runner.commit(
            "exit" if ordinal == fails - 1 else "succeeded", claim_next=ordinal + 1 < first.status().total
        )
    assert [task.index for task in second.tasks() if task.state != "queued"] == skipped
    assert second.status().counts["skipped"] == len(skipped)
    first.retry()
    assert [task.index for task in second.tasks() if task.state == "waiting"] == skipped
    node.claim().commit("succeeded", claim_next=False)
    assert set(get_states(second)) == {"queued"}


def test_step_waits_for_every_one_of_many_jobs(client, node):
    parts = client.submit_many([farm.JobSpec.single(["true"], name="part")] * 250)
    last = client.submit(["true"], after="par*", priority=1)
    assert node.run_all(fail_ordinals(parts[-1], 0)) == [(job.id, 0) for job in parts]
    assert next(last.tasks()).message == "job 250 failed"
    parts[-1].retry()
    assert node.run_all() == [(250, 0), (last.id, 0)]


def test_invalid_dependency_is_rejected(client):
    first = client.submit(["true"], array="1-3")
    with pytest.raises(farm.NotFoundError, match="no job 9"):
        client.submit(["true"], after=9)
    with pytest.raises(
        farm.InputError, match=r"--after-each \w+: the task with index=4 has no matching task"
    ):
        client.submit(["true"], array="1-4", after_each=first)
    with pytest.raises(farm.NotFoundError, match=r"^step call: after: .* 'algin'; did you mean 'align'"):
        client.submit_steps({"align": TRUE, "call": {**TRUE, "after": "algin"}})
    with pytest.raises(farm.InputError, match=r"^step call: --after-each align: .* no matching task"):
        client.submit_steps(
            {"align": {**TRUE, "array": 1}, "call": {**TRUE, "array": 2, "after_each": "align"}}
        )
    assert client.select().job_ids == [1]


def test_skipped_error_handler_and_its_dependents_do_not_fail_job(client, node):
    array = TRUE | {"array": "1-2"}
    steps = {
        "work": TRUE,
        "rescue": array | {"after_fail": "work"},
        "check": array | {"after_each": "rescue"},
    }
    job = client.submit_steps(steps | {"tell": TRUE | {"after": "check"}})
    node.run_all()
    assert job.status().counts == {"succeeded": 1, "skipped": 5}
    assert job.status().state == "succeeded"


def test_cancel_does_not_change_the_outcome_of_what_has_ended(client, node):
    ended = client.submit(["true"], array="1-2")
    client.select("1.2").cancel()
    node.claim().commit("exit", claim_next=False)
    assert ended.status().state == "failed"
    ended.cancel()
    assert ended.status().state == "failed"
    assert client.submit(["true"], after_fail=ended).status().state == "queued"


def test_job_cancelled_after_failure_does_not_count_as_failed(client, node):
    job = client.submit(["true"], array="1-2")
    rescue = client.submit(["true"], after_fail=job)
    node.claim().commit("exit", claim_next=False)
    job.cancel()
    assert (job.status().state, rescue.status().state) == ("cancelled", "skipped")
    with pytest.raises(farm.RefusedError, match="never retried"):
        job.filter(state="cancelled").retry()
    assert job.retry().tasks == 1
    assert get_states(job) == ["queued", "cancelled"]


def test_retry_resets_max_failures_count(client, node):
    job = client.submit(["true"], array="1-6", max_failures=2)
    for runner in node.claim_all():
        runner.commit("exit", claim_next=False)
    assert get_states(job) == ["failed"] * 3 + ["skipped"] * 3
    assert "--max-failures 2" in list(job.tasks())[-1].message
    client.select("1.1").retry()
    assert get_states(job) == ["queued", "failed", "failed"] + ["queued"] * 3
    node.run_all(fail_ordinals(job, 3, 4))
    assert get_states(job) == ["succeeded"] + ["failed"] * 4 + ["skipped"]


def test_tasks_retried_together_keep_dependency_order(client, node):
    array = TRUE | {"array": "1-2"}
    steps = {
        "a": array,
        "b": array | {"after_each": "a", "priority": 1},
        "c": TRUE | {"after": "b", "priority": 2},
    }
    job = client.submit_steps(steps)
    node.run_all()
    client.select("1:a.1").filter(state="succeeded").retry()
    client.select("1:b", "1:c").filter(state="succeeded").retry()
    assert get_states(job) == ["queued", "succeeded", "waiting", "queued", "waiting"]


def test_long_operation_fences_steps_and_delays_next_operation(client, node, monkeypatch):
    job = client.submit(["true"], array="1-30000")
    with monkeypatch.context() as patch:
        # Simulate a caller that exits without draining the work list.
        patch.setattr(StoreConnection, "drain_work_list", lambda *_: None)
        operations.start_operation(node.connection, "hold", [operations.Target("1:1", [range(29_999)])])
    assert 0 < job.status().counts["held"] < 29_999
    assert node.claim() is None
    assert client.select("1.29000-30000").release().tasks == 1000
    assert job.status().counts == {"held": 28_999, "queued": 1001}
    assert node.claim().claim.ordinals == [28_999]


def test_selection_spans_jobs_and_owners(client):
    with farm.Client(owner="ada") as ada:
        theirs = ada.submit(["true"], grid="x=1,2", name="scan-a")
        ours = [client.submit(["true"], grid="x=1,2", name=name) for name in ("scan-b", "other")]
        selection = client.select("scan-*", user="all", where={"x": 2})
        assert selection.cancel(dry_run=True) == selection.cancel() == Change(2, 2)
        client.select(user="ada").hold()
        assert [get_states(job) for job in (theirs, *ours)] == [
            ["held", "cancelled"],
            ["queued", "cancelled"],
            ["queued", "queued"],
        ]
    with pytest.raises(farm.NotFoundError, match="parameter 'y'"):
        client.select("other", where="y=1")


def test_alter_requires_whole_steps_and_skips_running_tasks(client, node):
    job = client.submit(["true"], array="1-3")
    running = node.claim()
    with pytest.raises(farm.RefusedError, match="share their scheduling options"):
        client.select("1.3").alter(cpus=2)
    assert job.alter(cpus=2).tasks == 2
    assert (running.claim.cpus, node.claim().claim.cpus) == (1, 2)


def test_begin_delays_job_start(client, node):
    late, soon = client.submit(["true"], begin="+1h"), client.submit(["true"], begin="+0.2s")
    wait_until(lambda: node.send_heartbeat() and soon.status().state == "queued")
    assert node.run_all() == [(soon.id, 0)]
    assert late.status().state == "waiting"


def test_prepare_that_fails_everywhere_fails_the_job_until_it_is_retried(client, node):
    job = client.submit(["true"], array="1-2", node_prepare="x", node_release="x")
    after = client.submit(["true"], after=job)
    (preparing,) = node.claim_all()
    assert preparing.commit("exit", claim_next=True).kind == "release"
    assert job.status().state == "finishing"
    preparing.commit("succeeded", claim_next=False)
    assert (job.status().state, after.status().state) == ("failed", "skipped")
    assert job.retry().tasks == 2
    assert node.run_all() == [(1, 0), (1, 1), (2, 0)]
    assert [hook.kind for hook in job.hooks()] == ["prepare", "release"] * 2


def test_dependents_wait_for_node_release(client, node):
    job = client.submit(["true"], node_release="x")
    after = client.submit(["true"], after=job)
    runner = node.claim()
    assert runner.commit("succeeded", claim_next=True).kind == "release"
    assert (job.status().state, after.status().state) == ("finishing", "waiting")
    assert runner.commit("exit", claim_next=True).job == after.id
    assert job.status().state == "succeeded"


def test_events_are_ordered_with_job_completion_last(client, node):
    job = client.submit_steps({"a": TRUE, "b": TRUE | {"after": "a"}, "c": TRUE | {"after": "b"}})
    events = job.events(follow=True)
    assert [next(events).state for _ in range(4)] == ["queued", "waiting", "waiting", "queued"]
    node.claim().commit("succeeded", claim_next=False)
    node.claim().commit("exit", claim_next=False)
    story = [(event.step, event.state) for event in events]
    assert [each for each in story if each[0]] == [
        *[("a", "running"), ("a", "succeeded")],
        *[("b", "queued"), ("b", "running"), ("b", "failed")],
        ("c", "skipped"),
    ]
    assert story[-1] == (None, "failed")
    assert [event.state for event in job.events(follow=True)] == ["succeeded", "failed", "skipped", "failed"]


@pytest.mark.parametrize("purged", [False, True])
def test_lagging_subscriber_misses_no_final_state(client, node, server, purged):
    job = client.submit(["true"], array="1-3")
    events = job.events(follow=True)
    assert [next(events).state for _ in range(4)] == ["queued"] * 4
    node.run_all(fail_ordinals(job, 1))
    if purged:
        jobs.purge_jobs(node.connection, [job.id])
    server.redis.xtrim("farm:events", 1, approximate=False)
    finals = [(1, "succeeded"), (3, "succeeded"), (2, "failed"), (None, "failed")]
    assert [(event.index, event.state) for event in events] == ([] if purged else finals)


def test_subscriber_without_selector_includes_new_jobs_of_owner(client, node):
    client.submit(["true"], hold=True)
    events = client.select().events(follow=True)
    assert [next(events).state for _ in range(2)] == ["held"] * 2
    with farm.Client(owner="ada") as ada:
        ada.submit(["true"], hold=True)
    client.submit(["true"])
    node.run_all()
    story = [(event.job, event.index, event.state) for event, _ in zip(events, range(5), strict=False)]
    assert (
        story
        == [(3, index, state) for state in ("queued", "running", "succeeded") for index in (1, None)][:5]
    )


def test_listener_propagates_callback_exception(client):
    listener = client.submit(["true"]).listen(on_task=lambda event: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        listener.join(30)
