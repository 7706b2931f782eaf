"""The examples in the manual of the first release, commit c65276f, still work unchanged.

tests/fixtures/released-manual holds that manual's code blocks and example files, and must never be updated.
"""

import doctest
import inspect
import re
import shlex
import subprocess
import sys
from itertools import takewhile

import pytest

from farm.cli.commands import COMMANDS, build_command
from tests.acceptance import test_how_to, test_readme
from tests.support import manual

RELEASED_DOCS = manual.ROOT / "tests/fixtures/released-manual/docs"

PAGE_TESTS = [
    ("../README.md", test_readme.test_shell_examples),
    ("../README.md", test_readme.test_python_example),
    ("running.md", test_how_to.test_running),
    ("pipelines.md", test_how_to.test_pipelines),
]


def read_examples(page):
    return [manual.read_code_blocks(page, language) for language in ("sh", "python")]


def is_page_unchanged(page, allow_appended=False):
    released_examples = read_examples(page)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manual, "DOCS", manual.ROOT / "docs")
        return (manual.DOCS / page).exists() and all(
            released == (current[: len(released)] if allow_appended else current)
            for released, current in zip(released_examples, read_examples(page), strict=True)
        )


@pytest.fixture(autouse=True)
def use_released_manual(monkeypatch):
    monkeypatch.setattr(manual, "DOCS", RELEASED_DOCS)


@pytest.mark.parametrize(("page", "page_test"), PAGE_TESTS)
def test_worked_examples(request, page, page_test):
    # The README always runs, so that this test is exercised even while no page has changed.
    if page != "../README.md" and is_page_unchanged(page):
        pytest.skip(f"{page_test.__name__} runs the same examples")
    page_test(*map(request.getfixturevalue, inspect.signature(page_test).parameters))


def test_sample_sheet_example(cluster, tmp_path):
    cluster.start_node("n1", 5, mem=2**32)
    output = manual.run_page("sample-sheet.md", tmp_path, "variants")
    assert "farm retry 1:align --mem 200M" in output
    assert "reused 7 of 10 tasks" in output
    expected_lines = ["ada 1 20", "ada 2 20", "bo 1 20", "bo 2 150", "cy 1 20", "cy 2 20"]
    assert (tmp_path / "cohort.txt").read_text().splitlines() == expected_lines


def test_hyper_parameters_example(one_node, tmp_path):
    assert "reused 9 of 18 tasks" in manual.run_page("hyper-parameters.md", tmp_path, "tuning")
    assert [row["lr"] for row in test_how_to.read_csv(tmp_path / "best.csv")] == ["1e-3"] * 3
    assert len(test_how_to.read_csv(tmp_path / "all.csv")) == 18


def test_nightly_run_example(one_node, tmp_path):
    manual.run_page("nightly-run.md", tmp_path, "monte-carlo")
    report = test_how_to.read_csv(tmp_path / "risk-2030-01-15.csv")
    assert [(row["book"], row["paths"]) for row in report] == [("fx", "4000"), ("rates", "4000")]


@pytest.mark.parametrize("page", ["cluster.md", "security.md"])
def test_deployment_examples_are_still_tested(page):
    """test_deployment.py and test_security.py run the current pages, with their hosts and certificates."""
    assert is_page_unchanged(page, allow_appended=True), f"also run the released examples of {page}"


def test_python_api_examples(one_node):
    examples = "\n".join(manual.read_code_blocks("python.md", "pycon"))
    test = doctest.DocTestParser().get_doctest(examples, {"__name__": "__main__"}, "python.md", None, 0)
    result = doctest.DocTestRunner().run(test, clear_globs=False)
    test.globs["client"].close()
    assert (result.failed, result.attempted) == (0, examples.count(">>> "))


def test_event_listener_example(one_node):
    [example] = manual.read_code_blocks("pipelines.md", "python")
    program = f"import farm\njob = farm.Client().submit(['true'])\n{example}"
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert "None None succeeded" in output.splitlines()


def test_sweep_examples(one_node, tmp_path):
    output = manual.run_page("sweeps.md", tmp_path)
    assert {f"lr={lr} seed={seed}" for lr in ("1e-4", "1e-3") for seed in "123"} <= set(output.splitlines())
    assert 'wc -l < "${farm_f}"' in output


@pytest.mark.parametrize("page", ["cli.md", "migrating.md", "reliability.md", "scheduling.md"])
def test_reference_commands_parse(page):
    """These pages name jobs, nodes and files that do not exist, so their commands are only parsed."""
    command_paths = sorted((path for paths in COMMANDS.values() for path in paths), key=len, reverse=True)
    lines = re.findall(r"(?:^|; )farm (.*?)\)?$", "".join(manual.read_code_blocks(page, "sh")), re.M)
    assert lines
    for line in lines:
        path = next(path for path in command_paths if f"{line} ".startswith(f"{path} "))
        words = shlex.split(line.removeprefix(path), comments=True)
        build_command(path).make_context(path, list(takewhile(lambda word: word not in (">", "&&"), words)))
