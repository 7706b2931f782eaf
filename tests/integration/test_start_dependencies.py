"""Dependencies on the start of a job, a step or a task."""

import pytest

from farm.errors import InputError


def test_after_start_waits_for_every_task_and_survives_a_requeue(client, simulate):
    node = simulate("n1", 2)
    upstream = client.submit(["true"], array="1-2", time="1h")
    downstream = client.submit(["true"], after_start=upstream.id)
    node.claim()
    assert downstream.status().state == "waiting"
    second = node.claim()
    assert downstream.status().state == "queued"
    assert client.submit(["true"], after_start=upstream.id).status().state == "queued"
    second.commit("requeued")
    assert downstream.status().state == "queued"


def test_after_start_of_one_task(client, simulate):
    node = simulate("n1", 3)
    upstream = client.submit(["true"], array="1-3", time="1h")
    downstream = client.submit(["true"], after_start=f"{upstream.id}.2", priority=-1)
    node.claim()
    assert downstream.status().state == "waiting"
    node.claim()
    assert downstream.status().state == "queued"
    assert client.submit(["true"], after_start=f"{upstream.id}.1").status().state == "queued"


def test_cancellation_meets_after_start_and_breaks_after_first_start(client):
    upstream = client.submit(["true"])
    jobs = [client.submit(["true"], **{name: upstream.id}) for name in ("after_start", "after_first_start")]
    upstream.cancel()
    assert [job.status().state for job in jobs] == ["queued", "skipped"]


def test_after_first_start_needs_one_task_of_a_whole_job(client, simulate):
    upstream = client.submit(["true"], array="1-2", time="1h")
    downstream = client.submit(["true"], after_first_start=upstream.id)
    assert downstream.status().state == "waiting"
    simulate("n1").claim()
    assert downstream.status().state == "queued"
    with pytest.raises(InputError, match="whole jobs"):
        client.submit(["true"], after_first_start=f"{upstream.id}.1")
