"""Failed tasks, NaN and malformed results in `farm results` and in the monitor."""

import re
from contextlib import closing

import pytest

from farm.model.limits import RESULT_DEPTH
from tests.support.monitor import Monitor


@pytest.fixture
def monitor(cluster, tmp_path):
    with closing(Monitor(tmp_path / "monitor.log")) as monitor:
        yield monitor


def run_job(cluster, tmp_path, results, failing_index=0):
    """Run one task for each text in `results`, which it writes to FARM_RESULT."""
    for index, text in enumerate(results, 1):
        (tmp_path / f"{index}.json").write_text(text)
    line = f'cp {tmp_path}/$FARM_INDEX.json "$FARM_RESULT" && [ $FARM_INDEX != {failing_index} ]'
    job = cluster.client.submit(shell=line, array=f"1-{len(results)}")
    job.wait()
    return job


def test_failed_task_never_ranks_and_nan_is_counted(one_node, monitor, tmp_path):
    losses = ["0.1", "3", "NaN", "2", "Infinity", "null"]
    job = run_job(
        one_node, tmp_path, [f'{{"loss": {loss}, "gain": NaN}}' for loss in losses], failing_index=1
    )

    def get_indices(**options):
        return [row["index"] for row in job.results(**options)]

    assert get_indices(sort="loss") == [4, 2, 5, 3, 6, 1]
    assert get_indices(sort="loss", limit=1) == [4]
    assert get_indices(sort="-loss")[-1] == get_indices(sort="seconds")[-1] == 1
    assert get_indices(sort="index")[0] == get_indices(sort="state")[0] == 1
    for options in (["--sort", "loss", "--limit", "1"], ["--filter", "loss<9", "--json"]):
        assert "1 task left NaN in loss" in one_node.run_cli("results", job.id, *options).stderr

    page = monitor.get_page(f"/jobs/{job.id}/analysis")
    assert re.findall(r'clip amount">([^<]*)<', page) == ["2", "3"]
    assert page.count("<circle") == 2
    assert "1 failed, 1 with NaN, 1 with an infinite or too large value, 1 without a number" in page
    page = monitor.get_page(f"/jobs/{job.id}/analysis?y=gain")
    assert "1 failed, 5 with NaN" in page
    assert "clip amount" not in page


def test_malformed_result_affects_only_its_row(one_node, monitor, tmp_path):
    def build_nested_json(opening, closing, depth):
        return '{"a":' + opening * depth + "NaN" + closing * depth + "}"

    too_deep = [
        build_nested_json('{"a":', "}", 3000),
        build_nested_json("[", "]", 3000),
        build_nested_json("[", "]", RESULT_DEPTH),
    ]
    unusual = [
        build_nested_json("[", "]", RESULT_DEPTH - 1),
        '{"loss": "' + "9" * 5000 + '"}',
        '{"loss": ' + "9" * 400 + "}",
        '{"loss": "\\ud83d\\u0000", "\\udc00": 1e999}',
        '{"' + "k" * 30_000 + '": {' + ",".join(f'"{number}":1' for number in range(3000)) + "}}",
    ]
    job = run_job(one_node, tmp_path, ['{"loss": 1}', *too_deep, *unusual])
    assert [row["index"] for row in job.results() if "result_error" in row] == [2, 3, 4]
    for options in ([], ["--csv"], ["--json"], ["--sort", "loss,a"], ["--filter", "loss>0"]):
        output = one_node.run_cli("results", job.id, *options, errors="replace").stdout
        assert 0 < len(output) < 2_000_000
    assert "3 malformed results" in monitor.get_page(f"/jobs/{job.id}/analysis")
    for index in range(1, 10):
        monitor.get_page(f"/jobs/{job.id}/main/{index}")
