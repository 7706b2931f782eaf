"""Batched reads of many jobs, including those of the invariant checker."""

import json

import pytest

JOB_COUNT = 230


def count_script_calls(server):
    return sum(each["calls"] for name, each in server.redis.info("commandstats").items() if "fcall" in name)


def test_small_jobs_are_read_in_batches_with_their_own_records(client, server, simulate, tmp_path):
    for number in range(JOB_COUNT):
        client.submit(["echo", str(number)], grid=f"x={number}", name="n")
    client.submit(["true"], array="1-300", name="n", hold=True)
    node = simulate()
    running = node.claim()
    node.run_all(lambda claim, ordinal: "exit" if claim.job % 2 else "succeeded")
    selection, initial_call_count = client.select("n*"), count_script_calls(server)
    tasks = [(task.job, task.params, task.state, len(task.attempts)) for task in selection.tasks()]
    assert [row.attempts for row in selection.usage("job")] == [1] * JOB_COUNT
    assert count_script_calls(server) - initial_call_count < 12
    states = ["running"] + ["failed" if job % 2 else "succeeded" for job in range(2, JOB_COUNT + 1)]
    assert tasks[:JOB_COUNT] == [(n + 1, {"x": str(n)}, state, 1) for n, state in enumerate(states)]
    assert tasks[JOB_COUNT:] == [(JOB_COUNT + 1, {}, "held", 0)] * 300

    running.commit("succeeded", claim_next=False)
    assert len(client.purge("n*", export="old.jsonl").jobs) == JOB_COUNT
    lines = list(map(json.loads, (tmp_path / "old.jsonl").read_text().splitlines()))
    assert [line["commands"]["main"]["command"][1] for line in lines[::2]] == list(map(str, range(JOB_COUNT)))
    assert [line["params"]["x"] for line in lines[1::2]] == list(map(str, range(JOB_COUNT)))


@pytest.mark.parametrize("max_pages", [4000, 1])
@pytest.mark.parametrize(
    ("key", "problem"),
    [
        ("pages:2:1", "step 2:main counts"),
        ("attempts:2:1:0", "step 2:main has task 0 succeeded, but its last record is None"),
        ("active_jobs", "job 2 is queued, which disagrees with the list of active jobs"),
        ("class_jobs:*", "job 2 is missing from its scheduling class"),
    ],
)
def test_the_checker_names_the_damaged_job(client, server, simulate, monkeypatch, max_pages, key, problem):
    monkeypatch.setattr("farm.store.invariants.jobs._MAX_PAGES", max_pages)
    node = simulate()
    client.submit(["true"])
    node.run_all()
    client.submit(["true"], array="1-5000")
    node.claim().commit("succeeded", claim_next=False)
    assert client.check() == []
    (name,) = server.redis.keys(f"farm:{key}")
    server.redis.rename(name, "renamed")
    (violation,) = client.check()
    server.redis.rename("renamed", name)
    assert violation.startswith(problem)
