"""Running tasks' figures, code versions and escalation, on a real node."""

import json
import subprocess
import sys
import time
from contextlib import closing

import pytest

import farm
from tests.support.monitor import Monitor
from tests.support.waiting import wait_until

TRAIN = """\
import json, os, sys, time
data = b"x" * 40_000_000
while time.process_time() < 0.2:
    pass
with open(os.environ["FARM_RESULT"], "w") as file:
    json.dump({"loss": float(sys.argv[1])}, file)
while not os.path.exists("finish"):
    time.sleep(0.02)
os.unlink(os.environ["FARM_RESULT"])
"""


@pytest.fixture
def node(shared_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARM_URL", shared_cluster.client.url)
    return shared_cluster


def test_running_tasks_show_their_progress_and_can_be_cancelled_by_it(node, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    job = node.client.submit([sys.executable, "train.py", "{x}"], grid="x=1.5,7.5")
    with closing(Monitor(tmp_path / "monitor.log")) as monitor:
        wait_until(lambda: [row.get("loss") for row in job.results()] == [1.5, 7.5])
        assert "loss=7.5" in monitor.get_page(f"/jobs/{job.id}")
    for task in job.tasks():
        assert (task.state, task.live_result) == ("running", {"loss": float(task.params["x"])})
        assert task.cpu_seconds > 0.15 and task.max_rss_bytes > 40_000_000
    assert "loss=7.5" in node.run_cli("tasks", job.id).stdout
    with pytest.raises(farm.InputError, match="los"):
        job.cancel(filter="los>2")
    assert "Cancelled 1 task" in node.run_cli("cancel", job.id, "--filter", "loss>2").stdout
    (tmp_path / "finish").touch()
    job.wait()
    # The first task deleted its result, so the interim one must not become final.
    assert [(row["state"], row.get("loss")) for row in job.results()] == [
        ("succeeded", None),
        ("cancelled", 7.5),
    ]


def test_results_tell_code_versions_apart(node, tmp_path):
    def commit_all():
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@lab.test"]
        for arguments in ["init"], ["add", "model.py"], ["commit", "-m", "change"]:
            subprocess.run([*git, *arguments], check=True, capture_output=True)
        return subprocess.check_output(["git", "rev-parse", "HEAD"], text=True)[:12]

    def run_task(index):
        task = node.client.select(f"{job.id}.{index}")
        task.release()
        assert task.wait().succeeded

    script = "import os, model; open(os.environ['FARM_RESULT'], 'w').write('{\"y\": %d}' % model.Y)\n"
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "model.py").write_text("Y = 1\n")
    first_commit = commit_all()
    job = node.client.submit([sys.executable, "-B", "train.py"], array="1-4", hold=True)
    run_task(1)
    (tmp_path / "train.py").touch()
    run_task(2)
    assert "code.digest" not in node.run_cli("results", job.id, "--csv").stdout
    (tmp_path / "train.py").write_text(script + "# edited\n")
    run_task(3)
    (tmp_path / "model.py").write_text("Y = 4\n")
    second_commit = commit_all()
    run_task(4)

    digests = [row["code.digest"] for row in job.results()]
    assert digests[0] == digests[1] and len(set(digests)) == 3
    assert [task.attempts[0].git_commit for task in job.tasks()] == [first_commit] * 3 + [second_commit]
    table = node.run_cli("results", job.id)
    assert all(text in table.stdout for text in (*digests, second_commit))
    assert "different versions" in table.stderr
    groups = node.run_cli("results", job.id, "--group-by", "code.digest", "--json").stdout.splitlines()
    assert [(row["count"], row["y.mean"]) for row in map(json.loads, groups)] == [(2, 1), (1, 1), (1, 4)]


def test_escalation_raises_the_enforced_limits(node):
    code = "import os, time; print(os.environ['FARM_MEM'], flush=True); x = b'x' * {size}; time.sleep(0.5)"
    memory_job = node.client.submit(
        [sys.executable, "-c", code], grid="size=1,90000000", mem="64M", max_mem="1G"
    )
    line = '[ "$FARM_ATTEMPT" = 2 ] && sleep 1.1 || sleep 60'
    time_job = node.client.submit(shell=line, time="1s", max_time="2s")
    assert memory_job.wait().succeeded and time_job.wait().succeeded
    assert [[each.reason for each in task.attempts] for task in memory_job.tasks()] == [
        [None],
        ["memory", None],
    ]
    assert b"".join(output.data for output in memory_job.output()).split() == [b"67108864", b"134217728"]
    assert [attempt.reason for attempt in next(time_job.tasks()).attempts] == ["timeout", None]


def test_python_calls_escalate(node):
    def allocate(size):
        data = b"x" * size
        time.sleep(0.5)
        return len(data)

    with farm.Executor(mem="100M", max_mem="1G") as executor:
        assert list(executor.map(allocate, [1, 120_000_000])) == [1, 120_000_000]
