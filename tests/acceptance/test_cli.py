"""The installed command against real nodes."""

import json
import os
import re
import subprocess

import pytest
import redis

from tests.support.cluster import FARM, is_alive
from tests.support.waiting import wait_until


def parse_json_lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_run_does_not_interleave_tasks_or_streams(one_node):
    line = "echo a{index}; echo e{index} >&2; sleep 0.0{index}; echo b{index}"
    done = one_node.run_cli("run", "--array", "1-6", "--shell", line)
    lines = done.stdout.split()
    assert sorted(zip(lines[::2], lines[1::2], strict=True)) == [(f"a{n}", f"b{n}") for n in range(1, 7)]
    assert sorted(done.stderr.splitlines()) == [f"e{n}" for n in range(1, 7)]


def test_failures_are_reported_explained_and_retried(one_node, tmp_path):
    cli = one_node.run_cli
    line = "test -e mended || { echo no {x} >&2; exit 3; }"
    done = cli("run", "--name", "sweep", "--grid", "x=1..7:1", "--shell", line, check=1)
    summary = done.stderr.partition("farm: job 1: 7 failed\n")[2]
    assert all(fact in summary for fact in ("exit 3", "1.1 (x=1)", "on n1", "farm retry 1"))
    assert "7 failed: exit 3" in cli("why", "sweep").stdout

    (tmp_path / "mended").touch()
    assert cli("retry", "sweep", "--where", "x=2", "--cpus", "2").stdout == "Retrying 1 task in 1 job.\n"
    cli("wait", "1.2")
    cli("wait", "sweep", check=1)
    [task] = parse_json_lines(cli("show", "1.2", "--json"))
    assert [(each["state"], each["cpus"]) for each in task["attempts"]] == [("failed", 1), ("succeeded", 2)]
    assert re.findall("Attempt .*", cli("show", "1.2").stdout) == [
        "Attempt 1: failed",
        "Attempt 2: succeeded",
    ]
    assert cli("logs", "1.2", "--stderr", "--attempt", "1").stdout == "no 2\n"
    assert len(parse_json_lines(cli("tasks", "last", "--reason", "exit", "--ran-on", "n1", "--json"))) == 6


def test_a_script_is_copied_and_gets_what_follows_it(one_node, tmp_path):
    script = tmp_path / "say.sh"
    script.write_text('echo "$@"\n')
    done = one_node.run_cli("submit", "--hold", "say.sh", "-x", "--cpus", "9")
    assert done.stdout == "1\n"
    assert "--cpus follows the script" in done.stderr
    script.write_text("exit 1\n")
    one_node.run_cli("release", "say.sh")
    assert one_node.run_cli("logs", "-f", "1").stdout == "-x --cpus 9\n"


def test_a_job_file_is_waited_for_and_its_events_end_with_the_jobs(one_node, tmp_path):
    (tmp_path / "job.toml").write_text(
        '[steps.a]\nshell = "printf one"\n[steps.b]\nshell = "echo two; echo three"\nafter = "a"\n'
    )
    assert one_node.run_cli("submit", "--wait", "--name", "both", "job.toml").stdout == "1\n"
    assert one_node.run_cli("logs", "both", "--label").stdout == "1:a.1\tone\n1:b.1\ttwo\n1:b.1\tthree\n"
    events = parse_json_lines(one_node.run_cli("events", "both", "-f", "--json"))
    assert [event["step"] for event in events] == ["a", "b", None]
    assert {event["state"] for event in events} == {"succeeded"}
    assert re.search(r"after +1:a\n", one_node.run_cli("show", "both").stdout)


def test_bytes_pass_through_arguments_and_logs(one_node):
    argument = os.fsdecode(b"\xff\x1b[2J\r")
    assert one_node.run_cli("run", "--", "printf", "%s", argument, text=False).stdout == os.fsencode(argument)
    assert one_node.run_cli("logs", "last", text=False).stdout == os.fsencode(argument)
    assert r"\udcff\x1b[2J\r" in one_node.run_cli("show", "last").stdout


def test_hold_alter_and_cancel(cluster):
    cli, job = cluster.run_cli, cluster.client.submit(["true"], array="1-10", name="idle")
    assert cli("hold", "idle.1-4").stdout == "Held 4 tasks in 1 job.\n"
    cli("alter", "idle", "--priority", "-5")
    assert cli("cancel", "--state", "queued", "--dry-run").stdout == "Would cancel 6 tasks in 1 job.\n"
    cli("cancel", check=2)
    cli("wait", "idle", "--timeout", "0.01", check=124)
    assert (job.status().counts, job.status().steps[0].priority) == ({"held": 4, "queued": 6}, -5)
    assert cli("cancel", "id*").stdout == "Cancelled 10 tasks in 1 job.\n"
    [status] = parse_json_lines(cli("status", "--json"))
    assert (status["name"], status["state"], status["counts"]) == ("idle", "cancelled", {"cancelled": 10})
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", status["submitted_at"])


def test_a_dry_run_starts_nothing_and_shows_no_secret(tmp_path):
    arguments = [
        "--grid",
        "x=a,b,c",
        "--env",
        "TOKEN=hunter2",
        "-o",
        "out/{x}",
        "--mem",
        "2G",
        "--",
        "echo",
        "{x}",
    ]
    done = subprocess.run(
        [FARM, "run", "--dry-run", *arguments], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    for expected in ("3 tasks", "echo a", "echo c", f"{tmp_path}/out/c", "2G of memory", "TOKEN"):
        assert expected in done.stdout
    assert "hunter2" not in done.stdout
    assert subprocess.run([FARM, "status"], capture_output=True, check=False).returncode == 3


def test_bad_input_gets_its_remedy_and_submits_nothing(cluster, tmp_path):
    (tmp_path / "job.toml").write_text('[steps.a]\nshell = "true"\n')
    for arguments, remedy in [
        (["submit"], "nothing to run"),
        (["submit", "remote-program", "hi"], "put -- before it"),
        (["submit", "missing.sh"], "check the name"),
        (["submit", "echo a | wc"], "--shell"),
        (["submit", "job.toml", "--hold"], "before job.toml"),
        (["submit", "--array", "9-", "--", "true"], "--array"),
        (["submit", "--aray", "1", "--", "true"], "--array"),
        (["stats"], "Did you mean status"),
        (["status", "--json", "--csv"], "mutually exclusive"),
        (["tasks", "7"], "no job 7"),
        (["wait", "last", "--timeout", "nan"], "give seconds"),
        (["node", "start", "--lifetime", "5"], "--lifetime"),
    ]:
        done = cluster.run_cli(*arguments, check=2)
        assert remedy in done.stderr
        assert not done.stdout and len(done.stderr.splitlines()) <= 2
    assert cluster.client.select().job_ids == []


@pytest.mark.parametrize("arguments", [["submit", "--", "true"], ["doctor"]])
def test_unreachable_error_omits_password(arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_URL", f"unix://:hunter2@{tmp_path}/none.sock")
    done = subprocess.run([FARM, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 3
    assert "none.sock" in done.stdout + done.stderr
    assert "hunter2" not in done.stdout + done.stderr


def test_a_node_from_start_to_removal(cluster, tmp_path):
    cli = cluster.run_cli
    (tmp_path / "farm.url").write_text(f"{cluster.url}\r\n", encoding="utf-8-sig")
    other_environment = {name: value for name, value in os.environ.items() if name != "FARM_URL"}
    options = "--name b --slots 3 --group fast --mem 1G --gpus 0,1 --resource lic=2 --url-file farm.url"
    pid = int(cli("node", "start", "--detach", *options.split(), env=other_environment).stdout)
    cli("node", "drain", "b", "--reason", "disk full")
    [node] = parse_json_lines(cli("nodes", "--json"))
    expected = {"state": "drained", "reason": "disk full", "slots": 3, "groups": ["fast"], "mem": 2**30}
    assert node | expected | {"gpus": ["0", "1"], "resources": {"lic": 2}} == node
    cli("node", "resume", "b")
    assert cli("nodes").stdout.splitlines()[1].split()[:3] == ["b", "up", "0/3"]
    cli("node", "stop", "b")
    wait_until(lambda: not is_alive(pid), "the node to exit")
    cli("node", "remove", "b")
    assert cluster.client.nodes() == []


def test_the_configuration_that_is_shown_can_be_applied(cluster, tmp_path):
    cluster.run_cli("config", "set", "resources.matlab", "10")
    (tmp_path / "saved.toml").write_text(cluster.run_cli("config", "show").stdout)
    cluster.client.set_config("resources.matlab", 1)
    cluster.run_cli("config", "apply", "saved.toml")
    assert cluster.client.config().resources == {"matlab": 10}


def test_doctor_finds_a_store_that_may_lose_work(cluster):
    with redis.Redis.from_url(cluster.url) as server:
        server.config_set("appendonly", "yes", "appendfsync", "always", "maxmemory-policy", "noeviction")
        assert "all hold" in cluster.run_cli("doctor").stdout
        server.config_set("appendfsync", "everysec")
    findings = parse_json_lines(cluster.run_cli("doctor", "--json", check=1))
    assert [finding["check"] for finding in findings if finding["state"] == "problem"] == ["appendfsync"]
