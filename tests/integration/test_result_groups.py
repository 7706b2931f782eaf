"""`farm results --group-by`."""

import json
import math
import re
import statistics
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

import farm
from farm.model.result_groups import group_rows
from tests.support.monitor import Monitor


@pytest.fixture
def job(client, simulate):
    """Three seeds for each of three values. One seed of lr=2 fails, and one of lr=3 diverges."""
    node, job = simulate(), client.submit(["true"], grid=["lr=1,2,3", "seed=1,2,3"])
    runner = node.claim()
    for ordinal, loss in enumerate([4, 5, 9, 1, 0, 2, 1, math.nan, 1]):
        runner.result = json.dumps({"loss": loss, "note": "text"}).encode()
        runner.commit("exit" if ordinal == 4 else "succeeded", claim_next=True)
    return job


def test_statistics_cover_only_the_tasks_that_succeeded(cluster, job, tmp_path):
    output = cluster.run_cli("results", job.id, "--group-by", "lr", "--sort", "loss.mean", "--csv").stdout
    assert output.splitlines() == [
        "lr,count,loss.mean,loss.std,loss.min,loss.max",
        f"2,2,1.5,{math.sqrt(0.5)},1,2",
        f"1,3,6.0,{math.sqrt(7)},4,9",
        "3,3,nan,nan,nan,nan",
    ]
    with closing(Monitor(tmp_path / "monitor.log")) as monitor:
        table = monitor.get_page(f"/jobs/{job.id}/analysis").partition("group-statistics")[2]
    assert re.findall(r"<td[^>]*>([^<]*)", table)[:3] == ["2", "2", "1.5"]


def test_conditions_select_tasks_or_groups(job):
    groups = job.results(group_by="lr", filter=["seed!=2", "loss.mean<2"], sort="-lr")
    assert [(row["lr"], row["count"], row["loss.mean"]) for row in groups] == [("3", 2, 1), ("2", 2, 1.5)]
    assert len(list(job.results(group_by=["lr", "seed"], filter="count=0"))) == 1
    for options in {"group_by": "rl"}, {"group_by": "lr", "sort": "loss"}:
        with pytest.raises(farm.InputError, match="column"):
            job.results(**options)


@given(st.lists(st.floats(-1e6, 1e6), min_size=2), st.sampled_from([0, 1e9]))
def test_statistics_match_the_standard_library(values, offset):
    values = [value + offset for value in values]
    [row] = group_rows(({"state": "succeeded", "y": value} for value in values), ["state"], ())
    expected = [statistics.mean(values), statistics.stdev(values), min(values), max(values)]
    assert list(row.values())[2:] == pytest.approx(expected, abs=1e-5)


def test_group_lists_its_code_versions_outside_a_git_repository():
    rows = [{"state": "succeeded", "code.digest": digest, "code.commit": None} for digest in "aba"]
    assert group_rows(rows, ["state"], ()) == [{"state": "succeeded", "count": 3, "code.digest": "a,b"}]
