"""`--skip-done` runs a task again exactly when something that its command names has changed."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import farm
from farm.model.command.named_paths import PATTERN_PREFIX, PathFinder
from farm.model.file_records import Snapshot
from farm.store.packing import pack
from tests.support.waiting import wait_until

COPY = "import shutil, sys; shutil.copy(*sys.argv[1:3])"


class Project:
    """A directory with the inputs a.in and b.in, and a job name of its own."""

    def __init__(self, client, name):
        self.client, self.options = client, {"name": name, "skip_done": True}
        write_file("a.in", "a")
        write_file("b.in", "b")

    def submit_job(self, command=None, **options):
        return self.client.submit(command, **{"grid": "x=a,b"} | self.options | options)

    def run_job(self, command=None, **options):
        """Return the values of `x` of the tasks that ran, concatenated."""
        return list_executed(self.submit_job(command, **options))

    def get_reasons(self, command=None, **options):
        spec = farm.JobSpec.single(command, **{"grid": "x=a,b"} | self.options | options)
        return self.client.preview(spec)[0].run_reasons


def list_executed(job):
    assert job.wait(60).succeeded, job.failures()
    return "".join(task.params.get("x", "-") for task in job.tasks() if not task.attempts[0].reused_from)


def write_file(name, text, mode=0o644):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


@pytest.fixture
def project(shared_cluster, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return Project(shared_cluster.client, f"job_{tmp_path.name}_x")


@pytest.mark.parametrize(
    "options",
    [
        {"command": ["cat", "{x}.in"]},
        {"command": ["dd", "if={x}.in"]},
        {"command": ["cat"], "stdin": "{x}.in"},
        {"command": ["sh", "-c", "cat < {x}.in"]},
        {"command": [sys.executable, "-Ic", "open('{x}.in')"]},
        {"command": ["true"], "env": {"INPUT": "{x}.in"}},
        {"command": ["{x}.in"], "script_text": "cat $1"},
        {"script_text": '# the task\'s input\ncat "${FARM_PARAM_x}.in"'},
        {"shell": "cat {x}.*"},
        {"shell": 'f={x}; echo "$(cat $f.in)"'},
        {"shell": "mkdir -p sub && cd sub && cat ../{x}.in >> ../log"},
        {"shell": "cat {x}.in | tee -a log"},
    ],
    ids=str,
)
def test_changed_input_reruns_only_its_task(project, options):
    write_file("log", "earlier\n")
    assert [project.run_job(**options) for _ in range(2)] == ["ab", ""]
    # The size and the modification time stay the same.
    status = os.stat("a.in")
    write_file("a.in", "A")
    os.utime("a.in", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [project.run_job(**options) for _ in range(2)] == ["a", ""]


@pytest.mark.parametrize(
    "options",
    [
        {"command": ["echo"], "stdout": "{x}.out"},
        {"command": ["cp", "{x}.in", "{x}.out"]},
        {"shell": "cat {x}.in > {x}.out"},
        {"shell": "cat {x}.in >> {x}.out"},
    ],
    ids=str,
)
def test_deleted_or_truncated_output_reruns_only_its_task(project, options):
    assert project.run_job(**options) == "ab"
    os.unlink("b.out")
    assert project.get_reasons(**options) == {f"{Path.cwd()}/b.out is missing": [1]}
    assert [project.run_job(**options) for _ in range(2)] == ["b", ""]
    os.truncate("a.out", 0)
    assert [project.run_job(**options) for _ in range(2)] == ["a", ""]


@pytest.mark.parametrize(
    "options",
    [
        {"command": ["./bin/tool"]},
        {"command": ["tool"]},
        {"command": ["env", "tool"]},
        {"command": ["sh", "bin/tool"]},
        {"command": ["./wrapper"]},
        {"shell": "true | tool {x}"},
        {"shell": "true && ./wrapper"},
        {"script_text": "tool"},
        {"script_text": "#!/usr/bin/env tool\n"},
    ],
    ids=str,
)
def test_changed_program_reruns_all_tasks(project, monkeypatch, options):
    monkeypatch.setenv("PATH", f"{Path.cwd()}/bin:{os.environ['PATH']}")
    write_file("wrapper", "#!/usr/bin/env tool\n", 0o755)
    for version in ("1", "22"):
        write_file("bin/tool", f"#!/bin/sh\necho {version}\n", 0o755)
        assert [project.run_job(**options) for _ in range(2)] == ["ab", ""]


def test_changed_module_of_a_python_script_reruns_all_tasks(project):
    write_file("code/main.py", "import os, library.model as model")
    write_file("code/library/model.py", "from . import (\n    layers,\n)")
    write_file("code/library/layers.py", "SIZE = 1")
    command = [sys.executable, "code/main.py"]
    project.run_job(command)
    write_file("code/unused.py", "")
    assert project.run_job(command) == ""
    write_file("code/library/layers.py", "SIZE = 10")
    assert project.run_job(command) == "ab"


def test_path_that_selects_another_program_reruns_all_tasks(project, monkeypatch):
    write_file("new/true", "#!/bin/sh\n", 0o755)
    project.run_job(["true"])
    monkeypatch.setenv("PATH", f"{Path.cwd()}/new:{os.environ['PATH']}")
    assert project.get_reasons(["true"]) == {"the program true has changed": [0, 1]}


@pytest.mark.parametrize(
    "options",
    [{"shell": "echo ${SEED:-0}"}, {"script_text": "echo $SEED"}, {"command": ["sh", "run.sh"]}],
    ids=str,
)
def test_only_a_named_variable_reruns_tasks(project, monkeypatch, options):
    write_file("run.sh", "echo $SEED")
    project.run_job(**options)
    monkeypatch.setenv("UNRELATED", "1")
    assert project.run_job(**options) == ""
    monkeypatch.setenv("SEED", "2")
    assert project.get_reasons(**options) == {"the variable SEED has changed": [0, 1]}


def test_reordered_rows_rerun_if_the_index_variable_is_named(project):
    project.run_job(shell="echo $FARM_INDEX", grid="x=a,b,c")
    assert project.run_job(shell="echo $FARM_INDEX", grid="x=c,b,a") == "ca"


def test_log_that_the_program_appends_to_reruns_nothing(project):
    write_file("append.sh", 'echo line >> "$1"')
    write_file("log", "earlier\n")
    command = ["sh", "append.sh", "log", "{x}"]
    project.run_job(command, max_running=1)
    assert project.run_job(command, grid="x=a,b,c") == "c"
    assert project.run_job(command, grid="x=a,b,c") == ""


def test_input_edited_during_the_task_is_not_classified_as_output(project, tmp_path):
    write_file("run.sh", "cat $1; touch ../started; until [ -e ../resume ]; do sleep 0.01; done")
    options = {"command": ["sh", "run.sh", "a.in"], "grid": "x=a"}
    job = project.submit_job(**options)
    wait_until((tmp_path / "started").exists, "the task to start")
    write_file("a.in", "edited")
    (tmp_path / "resume").touch()
    list_executed(job)
    assert [project.run_job(**options) for _ in range(2)] == ["a", ""]


def test_removing_a_repeated_row_rewrites_its_output_file(project):
    options = {"command": ["echo", "{x}"], "stdout": "{x}.out", "grid": None}
    project.run_job(**options, each=[{"x": x} for x in "aab"])
    assert project.run_job(**options, each=[{"x": x} for x in "ab"]) == "a"
    assert Path("a.out").read_text() == "a\n"


def test_job_without_file_records_is_not_reused(project, monkeypatch):
    def pack_without_programs(value):
        return pack({key: item for key, item in value.items() if key != "programs"})

    with monkeypatch.context() as patch:
        patch.setattr("farm.store.submission.pack", pack_without_programs)
        project.run_job(["true"])
    assert [project.run_job(["true"]) for _ in range(2)] == ["ab", ""]


@given(st.text("ab .*?[]{},$\\'\"`()<>&|;#=~\n-c", max_size=40))
def test_any_shell_text_gives_absolute_paths(text):
    launch = farm.JobSpec.single(["sh", "-c", text]).steps[0].launch
    paths = PathFinder(launch, None, {}).find_paths(launch.compile_invocation(1)(1, {}), 0, 1)
    assert all(path.removeprefix(PATTERN_PREFIX).startswith("/") for path in paths)
    Snapshot(paths).compare()


def test_new_match_of_a_pattern_reruns_the_task(project):
    project.run_job(shell="cat *.in")
    write_file("c.in", "c")
    assert project.get_reasons(shell="cat *.in") == {f"{Path.cwd()}/*.in has changed": [0, 1]}


def test_change_inside_a_named_directory_reruns_its_task(project):
    for name in "ab":
        write_file(f"in/{name}/sub/data", name)
    created = time.time()
    wait_until(lambda: time.time() > created + 0.01, "the file system's clock to advance")
    assert [project.run_job(["ls", "-R", "in/{x}"]) for _ in range(2)] == ["ab", ""]
    write_file("in/b/sub/data", "new")
    assert project.run_job(["ls", "-R", "in/{x}"]) == "b"


def test_shared_output_directory_reruns_tasks_only_after_an_external_change(project):
    os.mkdir("out")
    command = ["cp", "{x}.in", "out"]
    assert [project.run_job(command, max_running=1) for _ in range(2)] == ["ab", ""]
    os.unlink("out/a.in")
    assert "a" in project.run_job(command)


def test_pipeline_reruns_only_the_tasks_downstream_of_a_change(project):
    steps = {
        "copy": {"command": [sys.executable, "-Ic", COPY, "{x}.in", "{x}.mid"], "grid": "x=a,b"},
        "upper": {
            "shell": "mkdir -p out; tr a-z A-Z < {x}.mid > out/{x}",
            "grid": "x=a,b",
            "after_each": "copy",
        },
        "merge": {"shell": "cat out/* > merged", "after": "upper"},
    }

    def run_pipeline():
        return list_executed(project.client.submit_steps(steps, **project.options))

    assert [run_pipeline(), run_pipeline()] == ["abab-", ""]
    write_file("b.in", "new")
    assert [run_pipeline(), run_pipeline()] == ["bb-", ""]
    shutil.rmtree("out")
    assert [run_pipeline(), run_pipeline()] == ["ab-", ""]
    assert Path("merged").read_text() == "ANEW"


def test_dry_run_prints_the_reason_for_each_task(project, shared_cluster, monkeypatch):
    monkeypatch.setenv("FARM_URL", shared_cluster.url)
    project.run_job(["cat", "{x}.in"])
    write_file("b.in", "new")
    arguments = ["--name", project.options["name"], "--skip-done", "--dry-run", "--grid", "x=a,b,c,d"]
    output = shared_cluster.run_cli("submit", *arguments, "--", "cat", "{x}.in").stdout
    assert f"index 2: {Path.cwd()}/b.in has changed" in output
    assert "index 3-4: it has no earlier run" in output


def test_piped_input_is_compared_by_content(project, shared_cluster, monkeypatch):
    monkeypatch.setenv("FARM_URL", shared_cluster.url)
    arguments = ["submit", "--name", project.options["name"], "--skip-done", "--stdin", "-", "--", "cat"]
    jobs = (
        shared_cluster.client.job(int(shared_cluster.run_cli(*arguments, input=text).stdout))
        for text in ("1", "1", "2")
    )
    assert [list_executed(job) for job in jobs] == ["-", "", "-"]
