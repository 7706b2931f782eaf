"""Help, completion, the reference, and what a call imports."""

import os
import shlex
import subprocess
import sys
from importlib.metadata import version
from itertools import takewhile

import pytest

from farm.cli.commands import COMMANDS, build_command
from farm.model.job.options import OPTIONS
from tests.support.cluster import FARM
from tests.support.manual import ROOT

PATHS = [path for commands in COMMANDS.values() for path in commands]


def get_output(*arguments, **environment):
    return subprocess.check_output(arguments, text=True, env=os.environ | environment)


def test_the_reference_is_current():
    written = get_output(sys.executable, ROOT / "scripts/cli-reference", "--print")
    assert (ROOT / "docs/cli.md").read_text() == written, "run scripts/cli-reference"


@pytest.mark.parametrize("path", PATHS)
def test_each_command_has_examples_that_parse(path):
    command = build_command(path)
    examples = [line.partition(f"farm {path}")[2] for line in command.examples if f"farm {path}" in line]
    assert examples
    for example in examples:
        command.make_context(path, list(takewhile(">".__ne__, shlex.split(example))))


def test_the_models_options_are_the_commands():
    def list_flags(path):
        return {flag for parameter in build_command(path).params for flag in parameter.opts}

    for option in OPTIONS.values():
        assert list_flags("submit") & list_flags("run") >= set(option.flags)
        for flag in option.flags:
            # On commands that select tasks, --where is the selection's filter.
            is_expected = option.alterable or flag == "--where"
            assert (flag in list_flags("retry")) == (flag in list_flags("alter")) == is_expected


def test_help_and_version():
    assert get_output(sys.executable, "-P", "-m", "farm", "--version") == f"farm {version('farm')}\n"
    overview = get_output(FARM)
    assert all(f"\n  {path.split()[0]} " in overview for path in PATHS)
    assert "\nExamples:\n  farm node drain calc3" in get_output(FARM, "node", "drain", "--help")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("wait", "[OPTIONS] [SELECTOR]..."),
        ("config set", "[OPTIONS] KEY VALUE"),
        ("run", "[OPTIONS] [--] COMMAND... | SCRIPT [ARGS]... | JOBFILE"),
        ("qsub", "[OPTIONS] SCRIPT [ARGS]..."),
    ],
)
def test_usage_line_shows_declared_metavars(path, expected):
    help_text = get_output(FARM, *path.split(), "--help")
    assert " ".join(help_text.partition("\n\n")[0].split()) == f"Usage: farm {path} {expected}"
    assert "<str>" not in help_text


def test_completion(cluster):
    def get_completions(line):
        arguments = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return get_output(FARM, _FARM_COMPLETE="complete_bash", **arguments).split()

    cluster.client.submit(["true"])
    assert get_completions("farm node dr") == ["drain"]
    assert get_completions("farm submit --max-r") == ["--max-running"]
    assert get_completions("farm tasks --state fa") == ["failed"]
    assert get_completions("farm logs ") == ["last", "1", "true"]


@pytest.mark.parametrize("arguments", [["status"], ["submit", "--", "true"]])
def test_a_call_imports_only_what_it_needs(cluster, arguments):
    trace = cluster.run_cli(*arguments, env=os.environ | {"PYTHONVERBOSE": "1"}).stderr
    imported = {line.split("'")[1] for line in trace.splitlines() if line.startswith("import '")}
    assert f"farm.cli.{arguments[0]}" in imported
    assert not imported & {"rich", "celery", "kombu", "tornado", "farm.cli.run", "farm.cli.nodes"}
