"""Output files contain exactly what the tasks printed."""

import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import farm


@pytest.fixture
def run_job(shared_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_job(*command, **options):
        job = shared_cluster.client.submit(command or None, **options)
        assert job.wait(60).succeeded
        return job

    return run_job


def read_stream(job, stream):
    return b"".join(output.data for output in job.output((stream,)))


@settings(max_examples=50)
@given(
    st.lists(
        st.lists(st.sampled_from(["a", "./a", "b", "c", "d"]), min_size=1, max_size=5), min_size=1, max_size=3
    )
)
def test_file_is_shared_only_if_its_path_collides(columns):
    steps = {"pqr"[index]: {"each": [{"x": x} for x in column]} for index, column in enumerate(columns)}
    spec = farm.JobSpec.of_steps(steps, shell="true", stdout="out/{x}.txt")
    counts = Counter(x[-1] for column in columns for x in column)
    for step, column in zip(spec.steps, columns, strict=True):
        actual = [step.launch.owns_output(1, ordinal) for ordinal in range(len(column))]
        assert actual == [counts[x[-1]] == 1 for x in column]


def test_repeated_row_shares_only_its_own_file(run_job, tmp_path):
    options = {"each": [{"s": s} for s in "aba"], "stdout": "{s}.txt"}
    run_job("echo", "{s}", **options)
    assert (tmp_path / "a.txt").read_text() == "a\na\n"
    job = run_job("echo", "{s}", **options)
    assert (tmp_path / "b.txt").read_text() == "b\n"
    assert read_stream(job, "stdout") == b"a\nb\na\n"


def test_paths_that_collide_through_a_symlink_lose_no_output(run_job, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "b").symlink_to("a")
    run_job("echo", "{x}", grid="x=a,b", stdout="{x}/out")
    assert sorted((tmp_path / "a/out").read_text().split()) == ["a", "b"]


def test_two_spellings_of_one_path_merge_the_streams(run_job, tmp_path):
    for _ in range(2):
        run_job(shell="echo out; echo err >&2", stdout="log", stderr="./log")
    assert (tmp_path / "log").read_text() == "out\nerr\n"


@pytest.mark.parametrize(("line_length", "line_count"), [(50, 20_000), (5_000_000, 2)])
def test_shared_file_has_whole_lines(run_job, tmp_path, line_length, line_count):
    code = f"for _ in range({line_count}): print('{{index}}' * {line_length})"
    run_job(sys.executable, "-c", code, array="1-4", stdout="all.txt")
    counts = Counter((len(line), *set(line)) for line in (tmp_path / "all.txt").read_text().splitlines())
    assert counts == {(line_length, digit): line_count for digit in "1234"}


def test_unterminated_last_line_is_appended_unchanged(run_job, tmp_path):
    run_job("printf", "one\\ntwo", stdout="out", append=True)
    assert (tmp_path / "out").read_text() == "one\ntwo"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stdout": "/dev/stdout", "stderr": "/dev/stderr"}, (["out"], ["err"])),
        ({"stdout": "/proc/self/fd/1"}, (["out"], ["err"])),
        ({"stdout": "link"}, (["out"], ["err"])),
        ({"stdout": "{path}", "grid": "path=/dev/fd/1"}, (["out"], ["err"])),
        ({"stderr": "/dev/stdout"}, (["err", "out"], [])),
        ({"stdout": "/dev/stderr"}, ([], ["err", "out"])),
    ],
)
def test_descriptor_path_denotes_the_stream_of_the_task(run_job, shared_cluster, tmp_path, options, expected):
    (tmp_path / "link").symlink_to("/dev/stdout")
    job = run_job(shell="echo out; echo err >&2", **options)
    assert tuple(sorted(read_stream(job, name).decode().split()) for name in ("stdout", "stderr")) == expected
    assert not {"out", "err"} & set(shared_cluster.read_node_log("n1").splitlines())


def test_other_descriptors_are_refused():
    with pytest.raises(farm.InputError, match="file descriptor 63"):
        farm.JobSpec.single(["true"], stdout="/dev/fd/63")
