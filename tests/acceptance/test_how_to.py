"""The manual's worked examples behave as their pages describe."""

import csv

from farm.embedded import lifecycle
from tests.support.farm_server import run_farm_server
from tests.support.manual import ROOT, read_code_blocks, run_page
from tests.support.receivers import WebhookHandler, run_receiver
from tests.support.waiting import wait_until


def contains_sample_output(page, output):
    """Return True if `output` contains every line of the page's first `text` block."""
    lines = {line.strip() for line in output.splitlines()}
    return {line.strip() for line in read_code_blocks(page, "text")[0].splitlines()} <= lines


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_running(tmp_path):
    try:
        output = run_page("running.md", tmp_path)
        assert not lifecycle.is_up()
    finally:
        lifecycle.stop_farm("now")
    lines = output.splitlines()
    assert "started the embedded farm" in lines[0]
    assert {"hello 1", "hello 2", "hello 3", "task 2 of 2"} <= set(lines)
    assert "2 succeeded, 2 failed" in output


def test_sample_sheet(cluster, tmp_path):
    cluster.start_node("n1", 5, mem=2**32)
    output = run_page("sample-sheet.md", tmp_path, "variants")
    assert contains_sample_output("sample-sheet.md", output), output
    assert read_code_blocks("sample-sheet.md", "toml")[0] in (tmp_path / "variants.toml").read_text()
    assert "would have 9 tasks" in output
    assert "would have 4 tasks" in output
    assert "python3 align.py cy 1 20" in output
    assert f"{tmp_path}/aligned/ada.1.txt" in output
    expected_lines = ["ada 1 20", "ada 2 20", "bo 1 20", "bo 2 150", "cy 1 20", "cy 2 20", "dee 1 150"]
    assert (tmp_path / "cohort.txt").read_text().splitlines() == expected_lines
    executed = [
        (t.step, t.params.get("sample"))
        for t in cluster.client.job(2).tasks()
        if not t.attempts[0].reused_from
    ]
    assert executed == [("align", "cy"), ("align", "dee"), ("call", "cy"), ("call", "dee"), ("merge", None)]


def test_hyper_parameters(one_node, tmp_path):
    output = run_page("hyper-parameters.md", tmp_path, "tuning")
    assert contains_sample_output("hyper-parameters.md", output), output
    assert [(row["lr"], row["seed"]) for row in read_csv(tmp_path / "best.csv")] == [
        ("1e-3", n) for n in "123"
    ]
    assert "reused 9 of 18 tasks" in output
    assert output.count("2 canaries succeeded") == 1
    assert "forecast for the other 7" in output
    assert [float(row["loss"]) < 0.4 for row in read_csv(tmp_path / "all.csv")] == [True] * 18
    assert "reused 6 of 10 tasks" in output
    rates = read_csv(tmp_path / "search.csv")
    assert [row["count"] for row in rates] == ["2"] * 5
    assert rates == sorted(rates, key=lambda row: float(row["loss.mean"]))


def test_nightly_run(one_node, tmp_path, monkeypatch):
    with run_receiver(WebhookHandler) as webhook, run_farm_server(one_node.client.url):
        monkeypatch.setenv("ALERT_URL", f"json://{webhook.address}/")
        run_page("nightly-run.md", tmp_path, "monte-carlo")
        wait_until(lambda: webhook.messages)
    assert [message["title"] for message in webhook.messages] == ["farm job 2 (risk) succeeded"]
    assert one_node.client.select().job_ids == [1, 2]
    report = read_csv(tmp_path / "risk-2030-01-15.csv")
    assert [(row["book"], row["paths"]) for row in report] == [("fx", "4000"), ("rates", "4000")]


def test_sweeps(one_node, tmp_path):
    run_page("sweeps.md", tmp_path)
    assert [task.params for task in one_node.client.job("cat").tasks()] == [
        {"sample": sample, "lane": "1\n2"} for sample in ("ada", "bo")
    ]


def test_pipelines(one_node, tmp_path):
    assert read_code_blocks("pipelines.md", "toml")[0] in (ROOT / "examples/staging/staging.toml").read_text()
    output = run_page("pipelines.md", tmp_path, "staging")
    assert "summarise 0.2" in output
    assert "Cancelled 18 tasks in 2 jobs." in output
    assert one_node.client.job("staging").status().state == "succeeded"
    assert (tmp_path / "note.txt").exists()
    assert not (tmp_path / "alarm.txt").exists()
    assert list((tmp_path / "scratch").iterdir()) == []
