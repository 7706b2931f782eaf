"""The contract of `farm.protocol.listings`."""

from datetime import UTC, datetime, timedelta

import pytest

from farm.protocol.listings import ListStepInfo, ListTaskGroups, ResolveAllocations
from farm.protocol.query import TaskQuery
from farm.service import listings
from tests.contract.transports import covers

STATES = ("running", "unknown", "queued", "waiting", "held", "succeeded", "failed", "cancelled", "skipped")
QUERY = TaskQuery.from_job_ids([1])


def list_groups(transport, states=STATES, **options):
    return [
        (group.state, group.indices, len(group.attempts))
        for listing in transport.stream(ListTaskGroups(QUERY, states, **options))
        for group in listing.groups
    ]


@covers(ListStepInfo)
def test_step_info_separates_command_and_paths_from_scheduling(transport, api):
    notes = {"queue": "long", "stdout": "secret.%N"}
    api.submit(
        ["secret-\udcff"], name="n", array="2-8:3", cpus=2, group="a|b", env={"A": "secret"}, notes=notes
    )
    [step] = transport.stream(ListStepInfo(QUERY))
    assert (step.job.owner, step.status.total, step.scheduling.cpus) == ("alice", 3, 2)
    assert (step.is_array, str(step.array), step.requested_groups) == (True, "2-8:3", (("a", "b"),))
    assert (step.notes, step.details.path_notes) == ({"queue": "long"}, {"stdout": "secret.%N"})
    assert (step.details.launch.command, step.details.launch.env) == (("secret-\udcff",), {"A": "secret"})
    assert "secret" not in repr([getattr(step, name) for name in step.__slots__ if name != "details"])


@covers(ListTaskGroups)
def test_started_tasks_are_listed_singly_and_others_as_one_range(transport, api, simulate):
    api.submit(["x"], array="1-50000000")
    node = simulate("n1", 1)
    node.claim().commit("exit")
    node.claim()
    running, queued = ("running", (range(2, 3),), 1), ("queued", (range(3, 50_000_001),), 0)
    failed = ("failed", (range(1, 2),), 1)
    assert list_groups(transport) == [running, queued, failed]
    assert list_groups(transport, ("failed", "queued")) == [failed, queued]
    assert list_groups(transport, one_per_step=True) == [running]
    assert list(transport.stream(ListTaskGroups(QUERY, ("held",)))) == []


@covers(ListTaskGroups)
def test_finished_step_is_summarized_by_worst_outcome_and_filtered_by_end_time(transport, api, simulate):
    api.submit(["x"], array="1-3")
    simulate("n1", 1).run_all(lambda claim, ordinal: "exit" if ordinal == 1 else "succeeded")
    assert list_groups(transport, one_per_step=True) == [("failed", (range(2, 3),), 1)]
    assert len(list_groups(transport, ended_since=datetime.now(UTC) - timedelta(hours=1))) == 3
    assert list_groups(transport, ended_since=datetime.now(UTC) + timedelta(hours=1)) == []


@pytest.mark.parametrize("task_count", [1, 2, 600])
def test_task_that_changes_state_during_listing_is_listed_once(
    transport, api, simulate, monkeypatch, task_count
):
    node, read_steps = simulate("n1", 1), listings._read_steps
    job = api.submit(["x"], array=f"1-{task_count}")
    runner = node.claim()

    def read_steps_then_advance(*args):
        steps = list(read_steps(*args))
        runner.commit("exit")
        node.claim()
        return steps

    monkeypatch.setattr(listings, "_read_steps", read_steps_then_advance)
    listed = [
        (index, state) for state, ranges, _ in list_groups(transport) for span in ranges for index in span
    ]
    assert (1, "failed") in listed
    assert sorted(listed) == [(task.index, task.state) for task in job.tasks()]


@covers(ResolveAllocations)
def test_allocations_resolve_to_indices_and_unknown_tasks_are_skipped(transport, api):
    name = api.submit(["x"], array="10-40:10").status().steps[0].name
    tasks = ((1, name, 2), (1, name, 0), (1, name, 4), (1, name, -1), (1, "other", 1), (9, name, 0))
    [listing] = transport.stream(ResolveAllocations(tasks))
    assert [group.indices for group in listing.groups] == [(range(10, 11),), (range(30, 31),)]
