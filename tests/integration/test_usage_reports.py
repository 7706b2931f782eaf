"""Usage by several keys, across months, and after a purge."""

from datetime import datetime

import pytest

from farm.store import attempts
from farm.store.attempts import AttemptRecord


def finish_task(runner, started_at, hours):
    """Report a success that ran for `hours` from `started_at` and used half of one CPU."""
    claim, duration = runner.claim, hours * 3_600_000_000
    start = round(started_at.timestamp() * 1e6) - claim.claimed_at
    record = AttemptRecord(
        claim.ordinals[0], 1, "succeeded", 0, None, start, duration, duration // 2, 64, 0, 0
    )
    runner.claimant.commit_and_claim(claim.serial, [attempts.build_report(record)], serial=claim.serial + 1)


def test_usage_is_split_by_month_and_survives_a_purge(client, simulate):
    node = simulate(slots=4, gpus=["0"], groups=["gpu"])
    for _ in range(2):
        client.submit(["true"], cpus=2, gpus=0.5)
        finish_task(node.claim(), datetime(2025, 1, 31, 22), 26)

    def read_rows():
        return [
            (row.key, row.attempts, row.slot_seconds / 3600, row.gpu_seconds / 3600, row.cpu_seconds / 3600)
            for row in client.usage("group,month")
        ]

    expected = [(("gpu", "2025-01"), 2, 8, 2, 2), (("gpu", "2025-02"), 0, 96, 24, 24)]
    assert read_rows() == expected
    assert client.usage("month")[1].utilization == pytest.approx(1 / 28, rel=0.01)
    for job_id in (1, 2):
        assert client.purge(job_id).jobs == [job_id]
        assert read_rows() == expected
    assert [(row.key, row.max_rss_bytes) for row in client.usage("job")] == [(0, 65536)]
    assert client.usage(since="1d") == []
    assert client.check() == []


def test_running_work_is_reported_separately(client, simulate):
    client.submit(["true"], cpus=2, gpus=1)
    simulate(slots=4, gpus=["0"]).claim()
    [row] = client.usage()
    assert (row.running, row.seconds, row.utilization) == (1, None, pytest.approx(0.5, rel=0.01))
    assert row.running_slot_seconds == pytest.approx(2 * row.running_gpu_seconds, rel=0.01)
