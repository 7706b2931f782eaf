"""Comma-separated grid values and recursive glob patterns."""

import glob
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.errors import InputError
from farm.model.sweep.captures import expand_globs
from farm.model.sweep.grids import parse_grid


def parse_values(text):
    return list(parse_grid("x=" + text)[0].iter_column("x"))


@pytest.mark.parametrize(
    "expected",
    [
        ["[32,16]", "[64,8]"],
        ["(0.9, 0.999)", "none"],
        ["Conv(3,[1,2])", '{"a": "],", "b": 2}'],
        ["[0,1)", "[1,2)"],
        ["a(b"],
        ["5'", "3'", "it's"],
        ["000", "001", "010", "100"],
        ["1", "100", "200"],
        ['"a"', '"b"'],
    ],
)
def test_commas_split_only_outside_brackets(expected):
    assert parse_values(",".join(expected)) == expected


@settings(max_examples=50)
@given(
    st.lists(
        st.lists(st.recursive(st.integers() | st.text(",[]\"'\\ a"), st.lists, max_leaves=4)), min_size=1
    )
)
def test_json_arrays_stay_whole(arrays):
    expected = list(map(json.dumps, arrays))
    assert parse_values(",".join(expected)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1,2", "unbalanced"),
        ("1],[2", "unbalanced"),
        ('"a,b",c', "quoted"),
        ("c,'a,b'", "quoted"),
        ('c,"a,b",d', "quoted"),
        (r"a\,b", "escaped"),
        ("1,000,000", "thousands"),
        ("512,1,024", "thousands"),
    ],
)
def test_ambiguous_comma_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        parse_values(text)


@pytest.fixture
def directory_tree(tmp_path):
    for name in ("in/a.fq", "in/r[1]/b.fq", "in/r2/deep/c.fq", "in/.hidden/d.fq", "outside/e.fq"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/linked").symlink_to("../outside")
    return tmp_path


@pytest.mark.parametrize(
    "pattern",
    [
        "**",
        "**/",
        "in/**",
        "in/**/",
        "**/*.fq",
        "./*/**/deep/**/*",
        "in/**/**/a.fq",
        "in/**.fq",
        "{}/**/c.fq",
    ],
)
def test_glob_without_cycles_equals_standard_library(directory_tree, pattern):
    pattern = pattern.format(directory_tree)
    expected = sorted(set(glob.glob(pattern, root_dir=directory_tree, recursive=True)))
    assert list(expand_globs([], [("f", pattern)], str(directory_tree))[0].iter_column("f")) == expected


def test_glob_follows_no_cycle(directory_tree):
    links = {
        "in/r2/up": "..",
        "in/r2/top": "../..",
        "in/self": ".",
        "outside/back": "../in",
        "in/loop": "loop",
    }
    for name, target in links.items():
        (directory_tree / name).symlink_to(target)
    expected = ["in/a.fq", "in/linked/e.fq", "in/r2/deep/c.fq", "in/r[1]/b.fq"]
    assert list(expand_globs([], [("f", "in/**/*.fq")], str(directory_tree))[0].iter_column("f")) == expected
