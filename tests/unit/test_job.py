"""Test submit options, command expansion, job specifications and job files."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import msgpack
import pytest

from farm.errors import InputError
from farm.model.command.launch import Launch
from farm.model.job.job_file import load_job_file
from farm.model.job.options import OPTIONS, SubmitOptions
from farm.model.job.spec import Dependency, JobSpec

PIPELINE = """
node_prepare = "true"
env = { A = "1", B = "2" }
time = "1h"

[steps.report]
shell = "./report {book}"
grid = { book = ["fx", "rates"] }
after-each = "simulate"

[steps.simulate]
command = ["./sim", "{book}", "{lr}", 3]
grid = { book = ["fx", "rates"], lr = [1e-4] }
env = { B = "3" }
cpus = 2
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a directory whose name looks like a placeholder, which must not be expanded."""
    directory = tmp_path / "{here}"
    directory.mkdir()
    monkeypatch.chdir(directory)
    return directory


def build_invocation(command=None, ordinal=0, **options):
    step = JobSpec.single(command, **options).steps[0]
    launch = Launch.from_dict(msgpack.unpackb(msgpack.packb(step.launch.to_dict())))
    return launch.compile_invocation(12, "/spool/{script}")(*step.sweep.get_point(ordinal))


def test_submit_options_type_matches_declarations():
    assert list(SubmitOptions.__annotations__) == list(OPTIONS)


def test_model_imports_no_third_party_package():
    program = (
        "import sys, farm.model.job.job_file, farm.model.config, farm.model.job.pairing; print(*sys.modules)"
    )
    module_names = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert not {"redis", "celery", "kombu", "typer", "tomllib", "tomli_w", "csv"} & set(module_names.split())


def test_placeholders_expand_in_arguments_environment_and_paths(working_directory):
    invocation = build_invocation(
        ["run", "{f.name} {f.stem} {f.stem.stem} {f.suffix} {f.parent} {f.parent.name}", "{index:04}%{job}"],
        array="7",
        grid="f=/in/x/a.fq.gz",
        cwd="w{index}",
        env={"OUT": "{f.stem}"},
        stdin="{f}",
        stdout="./o/{job}.{index}",
    )
    assert invocation.argv == ["run", "a.fq.gz a.fq a .gz /in/x x", "0007%12"]
    assert invocation.env == {"FARM_PARAM_f": "/in/x/a.fq.gz", "OUT": "a.fq"}
    assert invocation[1:2] + invocation[3:6] == (
        f"{working_directory}/w7",
        "/in/x/a.fq.gz",
        f"{working_directory}/w7/o/12.7",
        None,
    )


@pytest.mark.parametrize(
    "word",
    [
        "${HOME}",
        "${x}",
        "{a,b}",
        "{}",
        "{print $1}",
        "{print x}",
        '{"a":{"b":1}}',
        "a{2}",
        "{a..z}",
        "{x:.x}",
    ],
)
def test_braces_of_other_languages_are_literal(word):
    assert build_invocation(["echo", word], grid="x=1").argv == ["echo", word]


def test_doubled_braces_and_braces_in_values_are_literal():
    assert build_invocation(["{{x}}", '{"a":{x}}'], grid="x={index}").argv == ["{x}", '{"a":{index}}']


def test_only_paths_expand_without_sweep(working_directory):
    invocation = build_invocation(["echo", "{index}", "{{x}}", "{y}"], env="A={job}", stdout="{job}.{index}")
    assert invocation.argv == ["echo", "{index}", "{{x}}", "{y}"]
    assert (invocation.env, invocation.stdout) == ({"A": "{job}"}, f"{working_directory}/12.1")


@pytest.mark.parametrize(
    ("content", "options", "interpreter"),
    [
        ("echo {x}", {}, ["bash"]),
        ("#! /usr/bin/env -S python3 -u\n", {}, ["/usr/bin/env", "-S python3 -u"]),
        ("#!/usr/bin/python3\r\n", {}, ["/usr/bin/python3"]),
        ("#!/bin/sh\n", {"interpreter": "zsh -e"}, ["zsh", "-e"]),
    ],
)
def test_script_interpreter_comes_from_shebang_or_option(content, options, interpreter):
    Path("a.sh").write_bytes(content.encode())
    assert build_invocation(["{x}"], script="a.sh", grid="x=1", **options).argv == [
        *interpreter,
        "/spool/{script}",
        "1",
    ]
    spec = JobSpec.single(script=Path("a.sh"))
    assert (spec.name, spec.steps[0].launch.script) == ("a.sh", content.encode())


@pytest.mark.parametrize(
    ("options", "own"),
    [
        ({"stdout": "out"}, True),
        ({"stdout": "out", "append": True}, False),
        ({"stdout": "/dev/null"}, False),
        ({"stdout": "{job}", "array": "1-2"}, False),
        ({"stdout": "{index}.out", "stderr": "{index}.err", "array": "1-100000000"}, True),
        ({"stdout": "o/{index}", "stderr": "e/{index}", "array": "1-100000000"}, True),
        ({"stdout": "{index}/../out", "array": "1-2"}, False),
        ({"stdout": "out", "cwd": "{index}", "array": "1-2"}, True),
        ({"stdout": "{index}", "array": "1-2", "grid": "x=a,b"}, False),
        ({"stdout": "{index}", "grid": "x=a,a"}, True),
        ({"stdout": "{x}", "grid": "x=a,b"}, True),
        ({"stdout": "{x}", "grid": "x=a,./a"}, False),
        ({"stdout": "{x.stem}", "grid": "x=a.1,a.2"}, False),
        ({"stdout": "{x}{y}", "grid": ["x=1..11", "y=1..11"]}, False),
        ({"stdout": "{x}_{y}", "grid": ["x=1..11", "y=1..11"]}, True),
        ({"stdout": "{x}_{y}", "grid": ["x=a,a_b", "y=b_c,c"]}, False),
        ({"stdout": "{x}", "stderr": "{y}", "each": [{"x": "a", "y": "b"}, {"x": "b", "y": "c"}]}, False),
    ],
)
def test_output_file_is_truncated_only_if_exclusive_to_one_task(options, own):
    launch = JobSpec.single(["true"], **options).steps[0].launch
    assert (launch.own_stdout and not launch.shared_stdout) is own


def test_steps_with_equal_output_paths_share_files():
    steps = {"a": {}, "b": {}, "c": {"stdout": "c/{index}"}}
    spec = JobSpec.of_steps(steps, shell="true", array="1-3", stdout="{index}")
    assert [step.launch.own_stdout for step in spec.steps] == [False, False, True]


def test_equal_stdout_and_stderr_paths_merge_streams():
    launch = JobSpec.single(["true"], stdout="log", stderr="log").steps[0].launch
    assert (launch.stderr, launch.merge_stderr, launch.own_stdout) == (None, True, True)


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (None, {}, "nothing to run"),
        ("echo hi", {}, "not a list of words"),
        (["a"], {"shell": "b"}, "only one"),
        (["a"], {"cpu": 1}, "did you mean 'cpus'"),
        (["a"], {"cpus": "0"}, "^--cpus: '0' is not a whole number from 1"),
        (["a"], {"cpus": True}, "not a whole number"),
        (["a"], {"mem": 4}, "under 1M"),
        (["a"], {"time": "60"}, "give a unit"),
        (["a"], {"priority": 1001}, "-1000 to 1,000"),
        (["a"], {"warn_signal": "USR9@1s"}, "not a signal"),
        (["a"], {"group": "a|"}, "not a valid group name"),
        (["a"], {"node": ""}, "not a valid node name"),
        (["a"], {"env": "A"}, "NAME=VALUE"),
        (["a"], {"name": "a\nb"}, "one line"),
        (["a"], {"match": "x"}, "--match requires --after-each"),
        (["a"], {"after": ""}, "not a selector"),
        (["a"], {"cwd": "none"}, "no directory"),
        (["a"], {"stdin": "none"}, "no file"),
        (["a"], {"stdout": "/tmp"}, "is a directory"),
        (["a"], {"stdin": "f", "stdout": "f", "after": 1}, "would be truncated"),
        (["a"], {"stdin": "f", "stderr": "./f", "after": 1}, "would be truncated"),
        (["a"], {"stdin": "{f}", "stdout": "{f.name}", "grid": "f=in/a,b"}, "/b is both input and output"),
        (["a"], {"stdout": "o/{x}", "grid": "x=a,,b"}, "task 2 .* cannot name a file"),
        (["a"], {"stdout": "{x}", "grid": "x=a," + "b" * 300}, "cannot name a file"),
        (["a", "x" * 140_000], {}, "one word is over"),
        (["{sed}"], {"grid": "seed=1"}, r"unknown placeholder \{sed\}; use \{index\}, \{job\}, \{seed\}"),
        (["{x.base}"], {"grid": "x=1"}, "a path has the parts"),
        (["{x:.2f}"], {"grid": "x=1"}, "unknown format"),
        (["a"], {"array": "1", "env": "A={b}"}, "unknown placeholder"),
        (None, {"script": "none.sh"}, "cannot read the script none.sh"),
        (None, {"script": "/dev/zero"}, "is over 4M"),
        (None, {"script_text": "#!/bin/bash\r\n"}, "Windows line endings"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_invalid_job_raises_single_line_error(command, options, message):
    with pytest.raises(InputError, match=message) as error_info:
        JobSpec.single(command, **options)
    assert "\n" not in str(error_info.value)


def test_missing_directory_is_allowed_with_dependency():
    step = JobSpec.single(["a"], cwd="later", after=[SimpleNamespace(id=3), "4,5", "6.1,2"]).steps[0]
    assert [dependency.target for dependency in step.dependencies] == ["3", "4", "5", "6.1,2"]


def test_context_excludes_variables_of_enclosing_task(monkeypatch):
    task_variables = {"FARM_JOB": "1", "FARM_PARAM_x": "1", "FARM_URL": "redis://:secret@x", "FARM_CPUS": "4"}
    task_variables |= {
        "OMP_NUM_THREADS": "4",
        "SLURM_JOB_ID": "1",
        "SGE_TASK_ID": "1",
        "NSLOTS": "1",
        "PBS_JOBID": "1",
    }
    inherited_variables = {"SGE_ROOT": "/sge", "SLURM_CONF": "/conf", "MINE": "x"}
    for name, value in (task_variables | inherited_variables).items():
        monkeypatch.setenv(name, value)
    previous_umask = os.umask(0o027)
    try:
        spec = JobSpec.single(["a"])
    finally:
        assert os.umask(previous_umask) == 0o027
    assert spec.umask == 0o027
    assert inherited_variables.items() <= spec.environment.items()
    assert not task_variables.keys() & spec.environment.keys()
    assert "MINE" not in JobSpec.single(["a"], clean_env=True).environment


def test_digest_depends_only_on_request(monkeypatch):
    first = JobSpec.single(["a"], begin="+1h", mem="1G", grid="x=1,2").compute_digest()
    monkeypatch.setenv("NEW", "1")
    assert JobSpec.single(["a"], grid={"x": [1, 2]}, mem="1024M", begin="+1h").compute_digest() == first
    for change in ({"begin": "+2h"}, {"mem": "2G"}, {"grid": "x=1,3"}, {"env": "A=1"}):
        assert (
            JobSpec.single(["a"], **{"begin": "+1h", "mem": "1G", "grid": "x=1,2"} | change).compute_digest()
            != first
        )


def test_job_file_loads_steps_in_dependency_order():
    Path("var.toml").write_text("\ufeff" + PIPELINE, newline="\r\n")
    spec = load_job_file("var.toml")
    simulate, report = spec.steps
    assert (spec.name, spec.node_prepare.env) == ("var", {"A": "1", "B": "2"})
    assert simulate.launch.compile_invocation(1, None)(*simulate.sweep.get_point(1)).argv == [
        "./sim",
        "rates",
        "1e-4",
        "3",
    ]
    assert (simulate.requested, simulate.launch.env) == ({"time": 3600, "cpus": 2}, {"A": "1", "B": "3"})
    assert report.dependencies == (Dependency("after_each", "simulate", sibling=True),)


def test_overrides_replace_options_and_keep_dependencies():
    Path("var.toml").write_text(PIPELINE)
    spec = load_job_file("var.toml", name="x", cpus="4", grid=["lr=1,2,3"], after_each=["9"])
    assert spec.name == "x"
    assert [(step.requested["cpus"], len(step.sweep)) for step in spec.steps] == [(4, 6), (4, 2)]
    assert [dependency.target for dependency in spec.steps[1].dependencies] == ["simulate", "9"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[steps.a]\nshell = 'x'\ncpu = 1", "steps.a: unknown key 'cpu'; did you mean 'cpus'"),
        ("[steps.a]\nshell = 'x'\ntime = 60", "steps.a: time: '60' is not a duration"),
        ("[steps.a]\ncommand = 'x y'", "steps.a: command: .* not a list of words"),
        ("[steps.a]\nshell = 'x'\nkey = 'k'", "step a: key belongs to the whole job"),
        ("[steps.a]\ncpus = 1", "step a: there is nothing to run"),
        ("[steps.1]\nshell = 'x'", "ends like a job's id"),
        ("[[steps]]\nshell = 'x'", r"\[steps.NAME\]"),
        ("shell = 'x'\n[steps.a]\nafter = 'b'\n[steps.b]\nafter_any = 'a'", "cycle"),
        ("shell = x", "not valid TOML: .*line 1"),
    ],
)
def test_job_file_error_names_file_and_key(content, message):
    Path("j.toml").write_text(content)
    with pytest.raises(InputError, match=rf"^j\.toml: .*{message}"):
        load_job_file("j.toml")


@pytest.mark.parametrize(
    ("sweep", "passed"),
    [({}, {"A": '{"a":1}', "B": "{{x}}", "C": "{x}"}), ({"grid": "x=1,2"}, {"A": '{"a":1}', "B": "{x}"})],
)
def test_hooks_get_variables_without_placeholders(sweep, passed):
    spec = JobSpec.single(["a"], node_prepare="b", env={"A": '{"a":1}', "B": "{{x}}", "C": "{x}"}, **sweep)
    assert spec.node_prepare.compile_invocation(1)(1, {}).env == passed


def test_name_that_parses_as_selector_gets_warning():
    names = ["20300115", "last", "1-100", "12.5", "1.sh", "last-run", "2030-01-15"]
    assert [name for name in names if JobSpec.single(["a"], name=name).warnings] == names[:4]
