"""The command line in an 80-column terminal, the input that users type, and shell completion."""

import json
import os
import subprocess

import pytest
from rich.cells import cell_len

import farm
from tests.support.cluster import FARM
from tests.support.terminal import Terminal, read_terminal_lines


def parse_job_ids(lines):
    return [int(word) for line in lines if (word := line.split()[0]).isdigit()]


def test_status_on_a_terminal_lists_live_and_recently_ended_jobs(cluster, client):
    live = client.submit_steps(
        {"align": {"command": ["true"], "array": "1-3"}, "merge": {"command": ["true"]}}
    )
    jobs = [client.submit(["true"]) for _ in range(30)]
    for job in [*jobs[1:], jobs[0]]:
        job.cancel()
    lines = read_terminal_lines("status")
    assert parse_job_ids(lines) == [1, 2, 28, 29, 30, 31]
    assert lines[-1].startswith("and 25 older jobs")
    assert len(parse_job_ids(read_terminal_lines("status", "--all"))) == 31
    assert parse_job_ids(read_terminal_lines("status", "--limit", "2")) == [30, 31]
    since = jobs[-1].status().ended_at.isoformat()
    assert parse_job_ids(cluster.run_cli("status", "--since", since).stdout.splitlines()) == [1, 2, 31]
    assert len(parse_job_ids(cluster.run_cli("status").stdout.splitlines())) == 31
    assert [json.loads(line)["job"] for line in read_terminal_lines("status", "--json")] == list(range(1, 32))
    assert [line.split() for line in read_terminal_lines("status", live)[-2:]] == [
        ["1:align", "3", "3", "queued"],
        ["1:merge", "1", "1", "queued"],
    ]
    with Terminal(["status", "--all", "--watch"], columns=80) as screen:
        screen.expect("more jobs")
        assert "4 queued" in screen.text()


def test_tables_fit_80_columns_and_omit_empty_columns(one_node, client):
    values = ["a/" * 60 + "end", "測定" * 40]
    result = json.dumps({f"metric_{number}": number for number in range(20)})
    script = 'echo "$RESULT" > "$FARM_RESULT"'
    client.submit(shell=script, name="long-" * 20, grid={"path": values}, env={"RESULT": result}).wait()
    tables = {
        command: read_terminal_lines(command, "1") for command in ("status", "tasks", "results", "events")
    }
    tables |= {command: read_terminal_lines(command) for command in ("nodes", "usage")}
    for command, lines in tables.items():
        assert max(map(cell_len, lines)) <= 80, (command, lines)
    assert "REASON" not in tables["tasks"][0]
    assert "".join(tables["tasks"]).count("測") == 40
    assert "more columns" in tables["results"][-1]
    piped = one_node.run_cli("tasks", "1").stdout.splitlines()
    assert (len(piped), "REASON" in piped[0], values[0] in piped[1]) == (3, True, True)


def test_multi_line_command_is_printed_as_written(cluster):
    script = "for x in 'a b'; do\n  echo \x1b$x\ndone"
    expected = "command      for x in 'a b'; do\n                 echo \\x1b$x\n               done\n"
    assert expected in cluster.run_cli("submit", "--dry-run", "--shell", script).stdout
    cluster.run_cli("submit", "--array", "1-2", "--shell", script)
    assert expected in cluster.run_cli("show", "1").stdout
    assert expected in cluster.run_cli("show", "1.2").stdout


def test_run_accepts_a_bare_command_a_throttle_and_short_options(one_node, client):
    assert (
        one_node.run_cli("run", "--array", "1-2%1", "-c", "2", "-t", "5m", "echo", "hi").stdout == "hi\nhi\n"
    )
    terms = client.job(1).steps()[0].terms
    assert (terms.max_running, terms.cpus, terms.time) == (1, 2, 300)
    assert client.submit(["true"], array="1-10%3").steps()[0].terms.max_running == 3
    with pytest.raises(farm.InputError, match="both"):
        client.submit(["true"], array="1-10%3", max_running=2)
    assert "no script, job file or command" in one_node.run_cli("run", "no-such-program", check=2).stderr


def test_logs_tail(one_node, client, tmp_path):
    client.submit(shell="seq {index}0000; printf end", array="1-2").wait()
    assert one_node.run_cli("logs", "1", "--tail", "2").stdout == "10000\nend20000\nend"
    job = client.submit(shell="seq 5; until [ -e go ]; do sleep 0.02; done; seq 6 9")
    next(job.output(follow=True))
    with subprocess.Popen([FARM, "logs", "-f", "-n", "1", str(job)], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"5\n"
        (tmp_path / "go").touch()
        assert process.stdout.read() == b"6\n7\n8\n9\n"


@pytest.mark.parametrize(
    ("arguments", "equivalent"),
    [
        ("submit --dependency afterok:1 true", "--after"),
        ("run --partition gpu true", "--group"),
        ("submit --mail-user ada@lab.test true", "--notify ADDRESS"),
        ("kill 1", "`farm cancel`"),
        ("queue", "`farm status`"),
    ],
)
def test_foreign_name_points_to_the_equivalent(cluster, arguments, equivalent):
    assert f"The equivalent is {equivalent}" in cluster.run_cli(*arguments.split(), check=2).stderr


def test_change_that_reaches_no_task_says_why_and_fails(cluster, client):
    client.submit(["true"], array="1-2").cancel()
    for command in ("cancel", "hold", "release", "retry", "alter --priority 1"):
        message = cluster.run_cli(*command.split(), "1", check=1).stderr
        assert f"has 2 cancelled; {command.split()[0]} applies" in message
    assert "no task matches" in cluster.run_cli("cancel", "--state", "running", check=1).stderr
    cluster.run_cli("cancel", "1", "--dry-run")
    assert "has 2 cancelled" in cluster.run_cli("cancel", "*").stderr


def test_exit_code_141_is_explained(one_node):
    assert "exit 141 (SIGPIPE" in one_node.run_cli("run", "--shell", "yes | head -1", check=1).stderr
    assert "exit 141 (SIGPIPE" in one_node.run_cli("why", "1").stdout


def test_completion_offers_names_parameters_and_keys(cluster, client):
    def complete_line(line):
        word_index = str(line.count(" "))
        variables = {"_FARM_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": word_index}
        return cluster.run_cli(env=os.environ | variables).stdout.split()

    client.submit(["true"], name="align", grid={"lr": [1], "seed": [1]})
    client.submit(["true"], name="a;b", grid={"other": [1]})
    client.set_config("resources.matlab", "2")
    assert complete_line("farm logs a") == ["align"]
    assert complete_line("farm tasks align --where ") == ["lr=", "seed="]
    assert complete_line("farm config set re") == ["requests.", "reruns", "resources.", "resources.matlab"]


def test_dry_run_shows_escalation_maximums(cluster):
    arguments = ["--mem", "1G", "--max-mem", "4G", "--time", "1m", "--max-time", "5m"]
    output = cluster.run_cli("submit", "--dry-run", *arguments, "true").stdout
    assert "memory doubled up to 4G, time doubled up to 5m" in output
