"""Common command-line mistakes, and the error messages for them."""

import pytest


@pytest.mark.parametrize(
    ("arguments", "content", "remedy"),
    [
        (["fit.py"], "print(1)\n", "--interpreter python3"),
        (["plot.R"], "print(1)\n", "--interpreter Rscript"),
        (["rows.csv"], "a,b\n1,2\n", "put --each before it"),
        (["job.toml"], '[steps.a]\ncomand = ["true"]\n', "did you mean 'command'"),
        (["job.toml"], '[step.a]\ncommand = ["true"]\n', "did you mean 'steps'"),
        (["--array", "1-2", "--array=5", "--", "true"], None, "--array is given twice"),
        (["--shell", "echo", "hi"], None, "the whole line in quotes"),
        (["--grid", "x", "1,2", "--", "true"], None, "'1,2' is neither an option nor a script"),
    ],
)
def test_mistake_is_refused_with_remedy(cluster, client, tmp_path, arguments, content, remedy):
    if content:
        (tmp_path / arguments[0]).write_text(content)
    assert remedy in cluster.run_cli("submit", *arguments, check=2, cwd=tmp_path).stderr
    assert not list(client.select().jobs())


def test_a_script_may_name_its_interpreter_either_way(cluster, tmp_path):
    (tmp_path / "bare.py").write_text("print(1)\n")
    (tmp_path / "marked.py").write_text("#!/usr/bin/env python3\nprint(1)\n")
    for arguments in (["--interpreter", "python3", "bare.py"], ["marked.py"]):
        assert "python3" in cluster.run_cli("submit", "--dry-run", *arguments, cwd=tmp_path).stdout


def test_retry_says_why_it_leaves_cancelled_tasks(cluster, client):
    job = client.submit(["true"])
    job.cancel()
    assert "submitted again" in cluster.run_cli("retry", str(job.id), check=1).stderr


@pytest.mark.parametrize("command", [[], ["node", "start"]])
def test_help_works_as_subcommand(cluster, command):
    assert cluster.run_cli("help", *command).stdout == cluster.run_cli(*command, "--help").stdout
