"""Test sweeps and their pairing against reference implementations that enumerate every point."""

from itertools import pairwise, product

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.errors import InputError
from farm.model import limits
from farm.model.job.pairing import pair_subset, pair_sweeps
from farm.model.job.spec import JobSpec
from farm.model.sweep.axes import TableAxis
from farm.model.sweep.grids import parse_grid
from farm.model.sweep.indices import IndexSet
from farm.model.sweep.product import Sweep

QUICK_SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=120)

ranges = st.builds(
    lambda a, n, step: range(a, a + n, step), st.integers(0, 12), st.integers(1, 9), st.integers(1, 4)
)
arrays = st.lists(ranges, min_size=1, max_size=3)
columns = st.lists(st.sampled_from("123"), min_size=1, max_size=3) | st.just(range(1, 4))
grids = st.dictionaries(st.sampled_from("abc"), columns)
tables = st.lists(
    st.fixed_dictionaries({"p": st.sampled_from("12"), "q": st.sampled_from("12")}), min_size=1, max_size=3
)
sources = st.fixed_dictionaries({"array": st.none() | arrays, "each": st.none() | tables, "grid": grids})


def build_sweep(**options):
    return JobSpec.single(["true"], **options).steps[0].sweep


def list_points(sweep):
    return [sweep.get_point(ordinal) for ordinal in range(len(sweep))]


def enumerate_product(array, each, grid):
    indices = sorted(set().union(*array)) if array else [None]
    return [
        (number if index is None else index, row | dict(zip(grid, map(str, values), strict=True)))
        for number, (index, row, *values) in enumerate(product(indices, each or [{}], *grid.values()), 1)
    ]


@QUICK_SETTINGS
@given(sources)
def test_points_equal_product_after_serialization(source):
    data, chunks = build_sweep(**source).to_dict()
    assert list_points(
        Sweep.from_dict(msgpack.unpackb(msgpack.packb(data)), chunks.get)
    ) == enumerate_product(**source)


@QUICK_SETTINGS
@given(
    sources,
    st.none() | arrays,
    st.dictionaries(st.sampled_from("abp"), st.lists(st.sampled_from("1234"), min_size=1), max_size=2),
)
def test_select_ordinals_returns_maximal_matching_ranges(source, indices, where):
    ordinal_ranges = list(build_sweep(**source).select_ordinals(indices and IndexSet.parse(indices), where))
    assert [ordinal for ordinal_range in ordinal_ranges for ordinal in ordinal_range] == [
        ordinal
        for ordinal, (index, params) in enumerate(enumerate_product(**source))
        if (not indices or any(index in part for part in indices))
        and all(params.get(name) in accepted for name, accepted in where.items())
    ]
    assert all(ordinal_range and ordinal_range.step == 1 for ordinal_range in ordinal_ranges)
    assert all(a.stop < b.start for a, b in pairwise(ordinal_ranges))


@QUICK_SETTINGS
@given(arrays, arrays)
def test_index_sets_agree_with_sets(first_ranges, second_ranges):
    a, b = IndexSet.parse(first_ranges), IndexSet.parse(second_ranges)
    assert list(a) == sorted(set().union(*first_ranges)) == [n for n in range(30) if n in a]
    assert [a[p] for ordinal_range in a.find_positions(b) for p in ordinal_range] == sorted(set(a) & set(b))
    assert list(IndexSet.parse(str(a))) == list(a)


@QUICK_SETTINGS
@given(sources, st.integers(1, 12))
def test_sample_is_distinct_and_covers_each_parameter(source, count):
    sweep = build_sweep(**source)
    sample = sweep.sample_evenly(count)
    assert sample == sorted(set(sample) & set(range(len(sweep))))
    assert len(sample) == min(count, len(sweep))
    if count >= 3:
        for name, values in source["grid"].items():
            assert {sweep.get_point(ordinal)[1][name] for ordinal in sample} == set(map(str, values))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("007,1e-4,a b", "007|1e-4|a b"),
        (",-v", "|-v"),
        ("../a,../b", "../a|../b"),
        ("0.1..0.5:0.1", "0.1|0.2|0.3|0.4|0.5"),
        ("0..1:0.25", "0|0.25|0.5|0.75|1"),
        ("-0.5..0.6:0.5", "-0.5|0.0|0.5"),
        ("3..1", "3|2|1"),
        ("1..0:-0.5", "1|0.5|0"),
        ("5..5", "5"),
        ("008..011", "008|009|010|011"),
        ("1..3,10,auto", "1|2|3|10|auto"),
        ("1e-4..3e-4:1e-4", "0.0001|0.0002|0.0003"),
        ("16..100:x2", "16|32|64"),
        ("1e-4..1e-2:x10", "1e-4|1e-3|1e-2"),
        ("1..0.01:x0.1", "1|0.1|0.01"),
        ("1e-4..1e-2:log5", "1e-4|3.16228e-4|1e-3|3.16228e-3|1e-2"),
        ("1..1000:log4", "1|10|100|1000"),
    ],
)
def test_grid_text_expands_to_values(text, expected):
    assert list(parse_grid("x=" + text)[0].iter_column("x")) == expected.split("|")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"array": "5-1"}, "runs backwards"),
        ({"array": "1-5:0"}, "step of 0"),
        ({"array": "1..5"}, "like 1-100"),
        ({"array": ""}, "not an index"),
        ({"array": []}, "no indices"),
        ({"array": range(0)}, "no indices"),
        ({"array": range(10**30)}, "out of range"),
        ({"array": "1-100000001"}, "100,000,001 tasks"),
        ({"array": "1-9999999999:2,2-9999999999:3"}, "too large to merge"),
        ({"grid": [f"{name}=1..1000" for name in "abcd"]}, "1,000,000,000,000 tasks"),
        ({"grid": "x=0..1e300:1e-300"}, r"over 10\^24"),
        ({"grid": "x=1..999999999999,0"}, "give one range alone"),
        ({"grid": "x=1..2:x1.0000001"}, "more than 10,000 points"),
        ({"grid": "x=0..1:x2"}, "above 0"),
        ({"grid": "x=0.1..0.5"}, "needs a step"),
        ({"grid": "x=1..5:0"}, "step is not a number"),
        ({"grid": "x=1,2,"}, "ends with a comma"),
        ({"grid": "x="}, "no value"),
        ({"grid": "x"}, "NAME=VALUE"),
        ({"grid": {"x": []}}, "no values"),
        ({"grid": {"x": ["a\0"]}}, "NUL"),
        ({"grid": {"x": [[1]]}}, "not a single value"),
        ({"grid": "index=1"}, "built in"),
        ({"grid": ["x=1", "x=2"]}, "given twice"),
        ({"each": []}, "no rows"),
        ({"glob": "f=*.none"}, "nothing matches"),
    ],
)
def test_invalid_sweep_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        build_sweep(**options)


def test_largest_sweep_is_not_enumerated():
    sweep = build_sweep(array="0-9999", grid="x=0..0.9999:0.0001")
    assert len(sweep) == limits.TASKS_PER_JOB
    assert sweep.get_point(len(sweep) - 1) == (9999, {"x": "0.9999"})
    assert list(sweep.select_ordinals(IndexSet.parse("5-6"), {"x": ["3e-4"]})) == [
        range(50003, 50004),
        range(60003, 60004),
    ]


def test_numbers_match_by_value_unless_text_matches_exactly():
    sweep = build_sweep(grid={"x": ["0.0003", "1.1", "1.10", "a,b", "a"]})
    for accepted, ordinals in {
        "3e-4": [0],
        "1.10": [2],
        "1.100": [1, 2],
        "a,b": [3],
        "a,3e-4": [0, 4],
    }.items():
        assert [
            ordinal
            for ordinal_range in sweep.select_ordinals(None, {"x": [accepted]})
            for ordinal in ordinal_range
        ] == ordinals


def test_large_table_fetches_chunks_on_demand():
    rows = [[f"sample-{n}\udcff", str(n)] for n in range(40_000)]
    data, chunks = Sweep(None, [TableAxis.from_rows(["s", "n"], rows)]).to_dict()
    assert len(chunks) > 2
    assert max(map(len, chunks.values())) < 1.1 * limits.CHUNK_BYTES
    fetched = []
    loaded = Sweep.from_dict(data, lambda digest: fetched.append(digest) or chunks[digest])
    assert (len(loaded), fetched) == (len(rows), [])
    assert [list(params.values()) for _, params in list_points(loaded)] == rows
    assert fetched == list(chunks)


def list_dependencies(pairing, total):
    """Return the upstream ordinals that each downstream ordinal depends on, and check the group tables."""
    if pairing is None:
        return [[ordinal] for ordinal in range(total)]
    spans = list(zip(pairing.up[0::2], pairing.up[1::2], strict=True))
    dependencies = [
        [up for up, (first, count) in enumerate(spans) if first <= g < first + count] for g in pairing.down
    ]
    for ordinal, group in enumerate(pairing.down):
        size, offset, count = pairing.groups[3 * group : 3 * group + 3]
        assert size == len(dependencies[ordinal])
        assert list(pairing.members[offset : offset + count]) == [
            n for n, g in enumerate(pairing.down) if g == group
        ]
    return dependencies


distinct_columns = st.lists(st.sampled_from("123"), min_size=1, unique=True)
keyed_grids = st.fixed_dictionaries(
    {"a": distinct_columns}, optional={"b": distinct_columns, "c": distinct_columns}
)


@QUICK_SETTINGS
@given(keyed_grids, keyed_grids, st.sampled_from([(), ("a",)]))
def test_pairing_by_parameter_agrees_with_a_join(up_grid, down_grid, match):
    up, down = build_sweep(grid=up_grid), build_sweep(grid=dict(reversed(down_grid.items())))
    keys = match or up_grid.keys() & down_grid.keys()
    expected = [
        [
            n
            for n, (_, upstream_params) in enumerate(list_points(up))
            if all(upstream_params[key] == downstream_params[key] for key in keys)
        ]
        for _, downstream_params in list_points(down)
    ]
    check_pairing(up, down, match, expected)


@QUICK_SETTINGS
@given(ranges, ranges)
def test_pairing_of_arrays_agrees_with_overlapping_spans(a, b):
    expected = [
        [n for n, i in enumerate(a) if (i == j if a.step == b.step else i < j + b.step and j < i + a.step)]
        for j in b
    ]
    check_pairing(build_sweep(array=a), build_sweep(array=b), (), expected)


def check_pairing(up, down, match, expected):
    if all(expected):
        assert list_dependencies(pair_sweeps(up, down, match), len(down)) == expected
    else:
        with pytest.raises(InputError, match="has no matching task"):
            pair_sweeps(up, down, match)


@pytest.mark.parametrize(
    ("up", "down", "expected"),
    [
        ({"array": "1-6:2"}, {"array": "1-6:3"}, [[0, 1], [1, 2]]),
        ({"array": "1-6"}, {"array": "1,3"}, [[0], [2]]),
        ({"array": "1-2", "grid": "b=x,y"}, {"grid": "b=x,y"}, [[0, 2], [1, 3]]),
        ({"array": "1-2", "grid": "b=x,y"}, {"array": "1-2", "grid": "b=y"}, [[1], [3]]),
        ({"array": "1-2", "grid": "b=x,y"}, {"array": "1", "grid": "b=y"}, [[1, 3]]),
        ({"grid": "lr=1e-3,1e-4"}, {"grid": "lr=0.0001"}, [[1]]),
        ({"grid": "f=a,b"}, {"array": "2"}, [[1]]),
    ],
)
def test_pairing_gives_expected_dependencies(up, down, expected):
    assert (
        list_dependencies(pair_sweeps(build_sweep(**up), build_sweep(**down), ()), len(expected)) == expected
    )


def test_equal_sweeps_pair_without_a_table():
    for source in ({"array": "1-100000000"}, {"grid": ["a=1..10000", "b=1..10000"]}):
        assert pair_sweeps(build_sweep(**source), build_sweep(**source), ()) is None


@pytest.mark.parametrize(
    ("up", "match", "message"),
    [
        ({}, (), "a sweep on both sides"),
        ({"grid": "b=1"}, (), "share no"),
        ({"grid": "b=1"}, ["a"], "no parameter"),
    ],
)
def test_unpairable_sweeps_are_rejected(up, match, message):
    with pytest.raises(InputError, match=message):
        pair_sweeps(build_sweep(**up), build_sweep(grid="a=1"), match)


def test_all_tasks_depend_on_subset():
    assert list_dependencies(pair_subset([range(1, 3), range(5, 6)], 2), 2) == [[1, 2, 5]] * 2


@pytest.mark.parametrize(("ordinal", "dependent_count"), [(99_999_999, 1), (0, 100_000_000)])
def test_dependency_on_single_tasks_is_limited(ordinal, dependent_count):
    with pytest.raises(InputError, match="10,000,000 tasks"):
        pair_subset([range(ordinal, ordinal + 1)], dependent_count)


def test_numbers_pair_across_notations_unless_sweep_has_both():
    assert list_dependencies(
        pair_sweeps(build_sweep(grid="v=1.1,2"), build_sweep(grid="v=2.0,1.10"), ()), 2
    ) == [[1], [0]]
    for up, down, unmatched in (("1.1,2", "1.1,1.10,2", "1.10"), ("7", "007,7", "007")):
        with pytest.raises(InputError, match=f"v='{unmatched}' has no matching task"):
            pair_sweeps(build_sweep(grid=f"v={up}"), build_sweep(grid=f"v={down}"), ())
