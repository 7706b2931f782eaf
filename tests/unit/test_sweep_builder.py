"""Test `--group-by`, `--where`, `--sample` and captures in `--glob`, without a store."""

import subprocess
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.errors import InputError
from farm.model.job.spec import JobSpec
from tests.unit.test_tables import read_rows

LANES = [{"sample": sample, "lane": lane} for sample, lane in ("b1", "a1", "b2")]


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_invocations(step):
    expand = step.launch.compile_invocation(1)
    return [expand(*step.sweep.get_point(ordinal)) for ordinal in range(len(step.sweep))]


def create_files(*names):
    for path in map(Path, names):
        path.parent.mkdir(exist_ok=True)
        path.touch()


def test_group_repeats_words_for_each_row():
    spec = JobSpec.single(["x", "-i{sample}.{lane:02}", "{sample}"], each=LANES, group_by="sample")
    assert [each.argv for each in get_invocations(spec.steps[0])] == [
        ["x", "-ib.01", "-ib.02", "b"],
        ["x", "-ia.01", "a"],
    ]
    assert read_rows(each=LANES, group_by="sample") == [{"sample": "b"}, {"sample": "a"}]


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.lists(st.text("a $`'\"\\*;(){}#", max_size=5), min_size=1, max_size=4))
def test_list_items_reach_shell_program_unchanged(values):
    line = r"""printf '[%s]' {v} "x/{v}" 'y{v}'.{key} | cat; printf '[%s]' $(true) {v}"""
    step = JobSpec.single(shell=line, each=[{"key": "k", "v": v} for v in values], group_by="key").steps[0]
    expected = [*values, *(f"x/{v}" for v in values), *(f"y{v}.k" for v in values), *values]
    output = subprocess.check_output(get_invocations(step)[0].argv, text=True)
    assert output == "".join(f"[{word}]" for word in expected)


def test_step_takes_points_from_later_sibling():
    steps = {
        "call": {"command": ["x", "{lane}"], "group_by": "sample", "after_each": "align"},
        "align": {"command": ["x"], "each": LANES},
    }
    call = JobSpec.of_steps(steps, where="sample=b").steps[1]
    assert [each.argv for each in get_invocations(call)] == [["x", "1", "2"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shell": "cat > {lane}"}, "cannot be used in a program name, an assignment or a redirection"),
        ({"shell": "x={lane}; echo $x"}, "cannot be used in a program name"),
        ({"shell": 'echo "$(cat {lane})"'}, "cannot be used in a word that contains whitespace"),
        ({"shell": "true", "stdout": "{lane}.txt"}, "add lane to --group-by"),
        ({"shell": "true", "group_by": "sampel"}, "did you mean 'sample'"),
        ({"shell": "true", "each": None}, "nothing to group"),
        ({"shell": "x {v}", "each": [{"sample": "a", "v": "1\n2"}]}, "line break"),
        ({"shell": "ssh h x {v}", "each": [{"sample": "a", "v": "1;2"}]}, "could be executed"),
        ({"shell": 'ssh h x "$FARM_PARAM_lane"'}, "could be executed"),
        ({"shell": "true", "where": "sample=c"}, "no point has sample=c"),
        ({"shell": "true", "where": "lnae=1"}, "--where: unknown parameter 'lnae'"),
        ({"shell": "true", "seed": 1}, "--seed requires --sample"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        JobSpec.single(**{"each": LANES, "group_by": "sample"} | options)


def test_where_filters_each_source_before_the_product():
    options = {"each": LANES, "grid": "n=1..1000000000000", "where": ["sample=b,typo", "n=7", "lane=2.0"]}
    assert read_rows(**options) == [{"sample": "b", "lane": "2", "n": "7"}]
    assert JobSpec.single(["true"], **options).warnings == ["--where: no selected point has sample=typo"]


def test_captures_pair_files_and_join_table():
    create_files(*(f"in/{s}_x_L1_R{read}.fq" for s in "abc" for read in "12"))
    globs = {"r1": "in/{sample}_L?_R1.fq", "r2": "**/{sample}_L*_R2.fq"}
    assert read_rows(glob=globs) == [
        {"r1": f"in/{s}_x_L1_R1.fq", "sample": f"{s}_x", "r2": f"in/{s}_x_L1_R2.fq"} for s in "abc"
    ]
    spec = JobSpec.single(["x", "{r1}"], each=[{"sample": "b_x"}], glob={"r1": globs["r1"]})
    assert [each.argv for each in get_invocations(spec.steps[0])] == [["x", "in/b_x_L1_R1.fq"]]
    assert "'in/a_x_L1_R1.fq' gets no task" in spec.warnings[0]


def test_repeated_and_escaped_captures():
    create_files("a/a.{x}", "a/b.{x}")
    assert read_rows(glob="f=./{s}/{s}.{{x}}") == [{"f": "./a/a.{x}", "s": "a"}]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("a.1.R1 a.1.R2 b.1.R1", "no path has s='b'"),
        ("a.1.R1 a.1.R2 b.1.R2", "'b.1.R2' has s='b', but no path of --glob r1"),
        ("a.1.R1 a.1.R2 a.2.R1 a.2.R2", "their pairing is ambiguous"),
        ("a.b.1.R1 a.b.1.R2", "may be 'a.b' or 'a'"),
    ],
)
def test_unpaired_or_ambiguous_files_are_rejected(files, message):
    create_files(*files.split())
    with pytest.raises(InputError, match=message):
        read_rows(glob=["r1={s}.*.R1", "r2={s}.*.R2"])


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.integers(1, 40), st.integers(0, 9), st.sampled_from(["1..5", "uniform(-1,1)", "1..1000000000000"]))
def test_larger_sample_extends_sequence_without_repeats(count, seed, values):
    small, large = (read_rows(grid=["a=x,y,z", f"b={values}"], sample=n, seed=seed) for n in (count, 50))
    assert large[:count] == small
    assert len({tuple(row.values()) for row in large}) == len(large) == (15 if values == "1..5" else 50)


def test_samples_follow_their_distributions():
    grid = ["lr=loguniform(1e-5,1e-1)", "x=uniform(1000000,1000001)", "k=1..4"]
    rows = read_rows(grid=grid, sample=2000)
    for get_quartile in (
        lambda row: f"{float(row['lr']):e}"[-1],
        lambda row: int((float(row["x"]) - 1e6) * 4),
        lambda row: row["k"],
    ):
        assert [430 < count < 570 for count in Counter(map(get_quartile, rows)).values()] == [True] * 4
    assert read_rows(grid=grid, sample=1, seed=1) != rows[:1]


def test_sample_sequence_is_stable():
    """`--skip-done` depends on the same seed giving the same points in every version."""
    assert read_rows(grid=["lr=loguniform(1e-5,1e-1)", "k=1..9"], sample=1) == [
        {"lr": "0.00559762", "k": "9"}
    ]
    assert read_rows(grid=["a=1..1000000", "b=1..1000000"], sample=1) == [{"a": "947886", "b": "777782"}]


@pytest.mark.parametrize("text", ["uniform(1)", "uniform(2,1)", "loguniform(0,1)", "uniform(a,b)"])
def test_invalid_distribution_is_text_without_sample(text):
    with pytest.raises(InputError, match="numbers in ascending order"):
        read_rows(grid=f"x={text}", sample=1)
    assert read_rows(grid=f"x={text}") == [{"x": text}]
    assert "add --sample" in JobSpec.single(["true"], grid=f"x={text}").warnings[0]
