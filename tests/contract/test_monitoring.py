"""The contract of `farm.protocol.monitoring`."""

import os
from datetime import UTC, datetime

import pytest

from farm.errors import InputError, NotFoundError
from farm.protocol.monitoring import (
    STATE_LETTERS,
    DescribeStep,
    DescribeTask,
    EventPosition,
    ExplainPendingSteps,
    GetEventPosition,
    GetStoreClock,
    GroupSampledFailures,
    ListQueues,
    ListRecentJobs,
    QueueStatus,
    ReadOutputBatch,
    ReadRunTimes,
    ReadSampledResults,
    ReadStateChanges,
    ReadTaskIndices,
    ReadTaskRecords,
    ReadTaskStates,
    SearchJobs,
    StateChanges,
    StepKey,
    TaskSet,
)
from tests.contract.transports import covers


@covers(SearchJobs)
def test_search_matches_every_word_among_all_users_jobs(api, transport, connect):
    api.submit(["true"], name="Align-reads")
    connect("bob").submit(["true"], name="align-genes")
    expected = {"": [2, 1], "ALIGN": [2, 1], "align bob": [2], "1": [1], "reads bob": []}
    assert {text: transport.send(SearchJobs(text)) for text in expected} == expected


@covers(GetStoreClock, ListRecentJobs)
def test_recent_jobs_are_the_live_and_the_recently_ended(api, transport):
    job = api.submit(["true"])
    api.submit(["true"])
    now = datetime.fromtimestamp(transport.send(GetStoreClock()), UTC)
    job.cancel()
    assert job.status().submitted_at <= now
    recent = transport.send(ListRecentJobs(now))
    # No job ended before `now`, so the store cannot rule out that its record was trimmed.
    assert (recent.live, recent.ended) == ([2], None)
    assert transport.send(ListRecentJobs(now.replace(year=now.year + 4))).ended == []


@covers(GetEventPosition, ReadStateChanges)
def test_state_changes_resume_at_a_position_and_report_gaps(api, transport, simulate):
    api.submit_steps({"a": {"command": ["true"]}, "b": {"command": ["true"], "array": "1-600"}})
    start = transport.send(GetEventPosition())
    assert transport.send(ReadStateChanges(start)) == StateChanges(start)
    api.select("1:b.300").hold()
    changes = transport.send(ReadStateChanges(start))
    assert (changes.job_ids, changes.code_changes) == ([1], [(StepKey(1, 1), None, 250, 49, "Q")])
    assert changes.position == transport.send(GetEventPosition()) > start
    trimmed = EventPosition(1, 0)
    assert transport.send(ReadStateChanges(trimmed)) == StateChanges(changes.position, has_gap=True)


@covers(ListQueues)
def test_queues_are_listed_with_their_consumers(transport, simulate):
    assert transport.send(ListQueues()) == [QueueStatus("group.all", 0, 0)]
    simulate("n1")
    assert transport.send(ListQueues()) == [QueueStatus("group.all", 0, 1), QueueStatus("node.n1", 0, 1)]


@covers(ReadTaskStates)
def test_task_states_have_one_letter_per_existing_task(api, transport):
    api.submit(["true"], array="1-600")
    queued, held = STATE_LETTERS["queued"], STATE_LETTERS["held"]
    assert transport.send(ReadTaskStates(1, "main", range(595, 900))).letters == queued * 5
    api.select("1.251").hold()
    assert transport.send(ReadTaskStates(1, "main", range(248, 252))).letters == queued * 2 + held + queued
    with pytest.raises(NotFoundError, match="no step other"):
        transport.send(ReadTaskStates(1, "other", range(1)))


@covers(ReadTaskIndices, ReadTaskRecords)
def test_tasks_are_read_by_ordinal_and_missing_steps_are_empty(api, transport):
    non_utf8 = os.fsdecode(b"caf\xe9")
    api.submit(["true"], array="7", grid={"x": ["a", non_utf8]})
    task_sets = [TaskSet(1, "main", [range(1, 9)]), TaskSet.from_ordinal(9, "main", 0)]
    assert transport.send(ReadTaskIndices(task_sets)) == [[7], []]
    records, missing = transport.send(ReadTaskRecords(task_sets))
    assert [(task.ordinal, task.params) for task in records.tasks] == [(1, {"x": non_utf8})]
    assert (records.has_shared_indices, missing.tasks) == (True, [])


@pytest.mark.parametrize(
    ("ordinals", "message"),
    [
        ([range(2001)], "more than 2,000"),
        ([range(5, 9), range(6)], "ascending"),
        ([range(0, 9, 2)], "step of 1"),
    ],
)
def test_invalid_task_sets_are_rejected(api, transport, ordinals, message):
    api.submit(["true"], array="1-3000")
    with pytest.raises(InputError, match=message):
        transport.send(ReadTaskRecords([TaskSet(1, "main", ordinals)]))


@covers(DescribeStep, DescribeTask, ExplainPendingSteps)
def test_descriptions_have_the_command_but_not_the_environment(api, transport):
    api.submit(["echo", "{x}"], grid={"x": ["a", "b"]}, cpus=2, hold=True, env={"TOKEN": "top-secret"})
    step, task = transport.send(DescribeStep(1, "main")), transport.send(DescribeTask(1, "main", 1))
    assert ("{x}" in step.command, step.scheduling.cpus, step.is_calls) == (True, 2, False)
    assert (task.argv, task.directory) == (["echo", "b"], os.getcwd())
    assert "top-secret" not in repr((step, task))
    [line] = transport.send(ExplainPendingSteps(1, ["main"]))
    assert line.startswith("1: 2 held")
    with pytest.raises(NotFoundError, match="no task 3"):
        transport.send(DescribeTask(1, "main", 2))


@covers(ReadRunTimes, GroupSampledFailures, ReadSampledResults, ReadOutputBatch)
def test_outcomes_are_read_for_only_the_named_tasks(one_node, api, transport):
    script = """echo '{"y":' {x} '}' > "$FARM_RESULT"; head -c 5000000 /dev/zero; echo end >&2; exit {x}"""
    api.submit(shell=script, grid={"x": [3, 0, 4]}).wait()
    tasks = TaskSet(1, "main", [range(1, 3)])
    assert [run.state for run in transport.send(ReadRunTimes(tasks))] == ["succeeded", "failed"]
    [group] = transport.send(GroupSampledFailures(tasks))
    assert (group.count, group.examples[0].exit_code) == (1, 4)
    results = transport.send(ReadSampledResults(tasks))
    assert (results.parameter_columns, results.value_columns) == (["x"], ["y"])
    assert {ordinal: row["y"] for ordinal, row in results.rows.items()} == {1: 0, 2: 4}

    batches = [transport.send(ReadOutputBatch(1, "main", 1, attempt=1))]
    while batches[-1].has_more:
        batches.append(transport.send(ReadOutputBatch(1, "main", 1, 1, batches[-1].offsets)))
    output = {"stdout": b"", "stderr": b""}
    for stream, data in (chunk for batch in batches for chunk in batch.chunks):
        output[stream] += data
    assert output == {"stdout": bytes(5_000_000), "stderr": b"end\n"}
    assert (batches[0].is_complete, batches[-1].is_complete) == (False, True)
    with pytest.raises(NotFoundError, match="no attempt 2"):
        transport.send(ReadOutputBatch(1, "main", 1, attempt=2))
