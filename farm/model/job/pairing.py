"""Compute which upstream tasks each downstream task depends on under `--after-each`."""

from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from farm.errors import InputError
from farm.model import limits
from farm.model.sweep.indices import IndexSet
from farm.model.sweep.parameters import ValueIndex
from farm.model.sweep.product import Sweep
from farm.model.values import quote_value


@dataclass(frozen=True, slots=True)
class Pairing:
    """Join groups. When all upstream members of a group are done, its downstream members may start."""

    up: array[int]
    """Two entries per upstream ordinal: its first group, and the number of consecutive groups it is in.

    Ordinals beyond the end of the array are in no group.
    """
    groups: array[int]
    """Three entries per group: the number of upstream members, and an offset and a count in `members`."""
    members: array[int]
    """The downstream ordinals, ordered by group."""
    down: array[int]
    """The group of each downstream ordinal."""
    unmatched: str | None = None
    """A description of the upstream tasks that are in no group, if `pair_sweeps` found any."""


def pair_sweeps(upstream: Sweep, downstream: Sweep, match: Sequence[str] = ()) -> Pairing | None:
    """Join two sweeps on the keys in `match`, or on their common parameters if it is empty.

    Return None if each downstream ordinal depends on the equal upstream ordinal, which needs no table.
    """
    if not upstream.is_sweep or not downstream.is_sweep:
        raise InputError(
            "--after-each needs a sweep on both sides; use --after to wait for a whole job, "
            "or --group-by to take the points from upstream"
        )
    keys = list(match) or _get_default_keys(upstream, downstream)
    for key in keys:
        for side, sweep in (("the upstream job", upstream), ("this job", downstream)):
            if key != "index" and key not in _get_scalar_names(sweep):
                known = ", ".join(("index", *_get_scalar_names(sweep)))
                raise InputError(f"--match: {side} has no parameter {quote_value(key)}; it has {known}")
    upstream_keys = {*_get_scalar_names(upstream), *["index"] * (upstream.array is not None)}
    if upstream_keys <= set(keys) and _have_same_points(upstream, downstream):
        return None
    if max(len(upstream), len(downstream)) > limits.PAIRED_TASKS:
        raise InputError(
            f"--after-each pairs unequal sweeps of up to {limits.PAIRED_TASKS:,} tasks; "
            "give both the same sweep, or use --after"
        )
    if (
        upstream.array
        and downstream.array
        and not (upstream.axes or downstream.axes)
        and upstream.array.stride != downstream.array.stride
    ):
        pairing = _pair_by_span(upstream.array, downstream.array)
    else:
        pairing = _pair_by_key(upstream, downstream, keys)
    group_counts = pairing.up[1::2]
    if 0 not in group_counts:
        return pairing
    example = _format_point(upstream, group_counts.index(0), keys)
    return replace(
        pairing, unmatched=f"{group_counts.count(0):,} of {len(upstream):,} tasks, such as {example}"
    )


def _get_scalar_names(sweep: Sweep) -> list[str]:
    return [name for name in sweep.names if name not in sweep.list_names]


def _format_point(sweep: Sweep, ordinal: int, keys: Sequence[str]) -> str:
    index, params = sweep.get_point(ordinal)
    return ", ".join(f"{key}={quote_value(params.get(key, index))}" for key in keys)


def pair_subset(upstream_ranges: Iterable[range], downstream_count: int) -> Pairing:
    """Make every downstream task depend on all ordinals in the ascending `upstream_ranges`."""
    if downstream_count > limits.PAIRED_TASKS:
        raise InputError(
            f"up to {limits.PAIRED_TASKS:,} tasks can wait for single tasks; name a whole job or step"
        )
    links = array("I")
    for ordinals in upstream_ranges:
        if ordinals.stop > limits.PAIRED_TASKS:
            raise InputError(
                f"only a step's first {limits.PAIRED_TASKS:,} tasks can be individual dependencies; "
                "name a whole job or step"
            )
        links += _make_zeros(2 * ordinals.start - len(links)) + array("I", [0, 1]) * len(ordinals)
    groups = array("I", [links.count(1), 0, downstream_count])
    return Pairing(links, groups, array("I", range(downstream_count)), _make_zeros(downstream_count))


def _make_zeros(count: int) -> array[int]:
    return array("I", [0]) * count


def _get_default_keys(upstream: Sweep, downstream: Sweep) -> list[str]:
    """Return the default join keys: the common parameter names, or the index if there are none."""
    names = [name for name in _get_scalar_names(downstream) if name in _get_scalar_names(upstream)]
    if names:
        # The indices of different arrays are unrelated, so the safe join ignores them.
        return names + ["index"] * (upstream.array is not None and upstream.array == downstream.array)
    if upstream.array is None and downstream.array is None:
        raise InputError(
            f"the sweeps share no parameter ({', '.join(upstream.names)} against "
            f"{', '.join(downstream.names)}); give them one, or pair by position with --match index"
        )
    return ["index"]


def _have_same_points(upstream: Sweep, downstream: Sweep) -> bool:
    return upstream.array == downstream.array and [axis.stored_form for axis in upstream.axes] == [
        axis.stored_form for axis in downstream.axes
    ]


def _pair_by_span(upstream: IndexSet, downstream: IndexSet) -> Pairing:
    """Pair arrays with different strides by the overlap of their spans, [index, index + stride)."""
    starts = array("q", downstream)
    links, sizes = array("I"), _make_zeros(len(starts))
    first = stop = 0
    for index in upstream:
        while first < len(starts) and starts[first] + downstream.stride <= index:
            first += 1
        while stop < len(starts) and starts[stop] < index + upstream.stride:
            stop += 1
        links.extend((first, stop - first) if stop > first else (0, 0))
        for group in range(first, stop):
            sizes[group] += 1
    if 0 in sizes:
        raise _make_unmatched_error(f"index={starts[sizes.index(0)]}")
    return _build_pairing(links, sizes, array("I", range(len(starts))))


def _pair_by_key(upstream: Sweep, downstream: Sweep, keys: list[str]) -> Pairing:
    groups_by_key: dict[Hashable, int] = {}
    downstream_groups = array(
        "I",
        (
            groups_by_key.setdefault(key, len(groups_by_key))
            for key in _iter_join_keys(downstream, keys, upstream)
        ),
    )
    links, sizes = array("I"), _make_zeros(len(groups_by_key))
    for key in _iter_join_keys(upstream, keys):
        group = groups_by_key.get(key)
        if group is None:
            links.extend((0, 0))
        else:
            links.extend((group, 1))
            sizes[group] += 1
    if 0 in sizes:
        raise _make_unmatched_error(_format_point(downstream, downstream_groups.index(sizes.index(0)), keys))
    return _build_pairing(links, sizes, downstream_groups)


def _iter_join_keys(sweep: Sweep, keys: list[str], reference: Sweep | None = None) -> Iterator[Hashable]:
    """Yield each point's join key. Numbers are converted to the notation that `reference` uses."""
    columns = []
    for key in keys:
        column: Iterable[Hashable] = sweep.iter_indices() if key == "index" else sweep.iter_column(key)
        if reference is not None and key != "index":
            equivalents = _map_equal_numbers(
                sweep.get_axis(key).iter_column(key), reference.get_axis(key).iter_column(key)
            )
            column = (
                map(equivalents.get, sweep.iter_column(key), sweep.iter_column(key), strict=False)
                if equivalents
                else column
            )
        columns.append(column)
    return iter(columns[0]) if len(columns) == 1 else zip(*columns, strict=True)


def _map_equal_numbers(values: Iterable[str], reference: Iterable[str]) -> dict[str, str]:
    """Map each number in `values` to the equal value in `reference`, if there is exactly one.

    A value is not mapped to one that `values` also contains, so `1.1` and `1.10` stay distinct in a sweep
    that has both.
    """
    distinct_values, reference_index = set(values), ValueIndex(reference)
    matches = ((value, reference_index.find_equal(value)) for value in distinct_values)
    return {
        value: equal[0] for value, equal in matches if len(equal) == 1 and equal[0] not in distinct_values
    }


def _build_pairing(links: array[int], sizes: array[int], downstream_groups: array[int]) -> Pairing:
    counts = _make_zeros(len(sizes))
    for group in downstream_groups:
        counts[group] += 1
    offsets = array("I", accumulate(counts, initial=0))[:-1]
    groups = _make_zeros(3 * len(sizes))
    groups[0::3], groups[1::3], groups[2::3] = sizes, offsets, counts
    members = _make_zeros(len(downstream_groups))
    for ordinal, group in enumerate(downstream_groups):
        members[offsets[group]] = ordinal
        offsets[group] += 1
    return Pairing(links, groups, members, downstream_groups)


def _make_unmatched_error(point: str) -> InputError:
    return InputError(
        f"the task with {point} has no matching task in the upstream job; "
        "make the sweeps agree, or name the keys with --match"
    )
