"""`--sample`: draw random points from grids and distributions, without expanding their product.

Each draw is a hash of the seed and the draw's index. A larger sample therefore starts with the smaller one,
on every host and Python version.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import shake_256

from farm.errors import InputError
from farm.model.sweep.axes import Axis, TableAxis
from farm.model.sweep.parameters import parse_number
from farm.model.values import quote_value

_DISTRIBUTION = re.compile(r"\s*(log)?uniform\((.*)\)\s*")
_SIGNIFICANT_DIGITS = 6
_FULL_DIGITS = 15
_QUANTILE_COUNT = 2**53


@dataclass(frozen=True, slots=True)
class _Distribution:
    """A uniform or log-uniform distribution of the parameter `name`."""

    name: str
    low: float
    high: float
    logarithmic: bool

    def draw_value(self, seed: int, index: int, digits: int) -> str:
        """Return draw number `index`, with `digits` significant digits of the interval's width."""
        quantile = _draw_integer(seed, self.name, index, _QUANTILE_COUNT) / _QUANTILE_COUNT
        if self.logarithmic:
            value = math.exp(math.log(self.low) * (1 - quantile) + math.log(self.high) * quantile)
        else:
            value = self.low * (1 - quantile) + self.high * quantile
        digits += max(0, int(math.log10(max(-self.low, self.high) / (self.high - self.low))))
        rounded = float(f"{value:.{digits}g}")
        return repr(min(max(rounded, self.low), self.high))


def is_distribution(axis: Axis) -> bool:
    """Return True if the only value of `axis` has the syntax of a distribution."""
    return axis.count == len(axis.names) == 1 and bool(_DISTRIBUTION.fullmatch(axis.get_row(0)[0]))


def sample_axes(axes: Sequence[Axis], count: int, seed: int) -> TableAxis:
    """Return `count` distinct points of the product of `axes`, or all points if there are fewer."""
    distributions = {axis.names: _parse_distribution(axis) for axis in axes if is_distribution(axis)}
    point_count = math.prod(axis.count for axis in axes)
    if not distributions:
        count = min(count, point_count)
    ordinals = list(_iter_permutation(seed, point_count, count)) if not distributions else None
    columns: list[Sequence[Sequence[str]]] = []
    stride = point_count
    for axis in axes:
        stride //= axis.count
        if distribution := distributions.get(axis.names):
            columns.append(list(zip(_iter_distinct_values(distribution, seed, count))))
            continue
        if ordinals is None:
            positions = [_draw_integer(seed, axis.names[0], index, axis.count) for index in range(count)]
        else:
            positions = [ordinal // stride % axis.count for ordinal in ordinals]
        # Reading in ascending order decodes each chunk of a table once.
        rows = {position: axis.get_row(position) for position in sorted(set(positions))}
        columns.append([rows[position] for position in positions])
    return TableAxis.from_rows(
        [name for axis in axes for name in axis.names],
        ([value for row in rows for value in row] for rows in zip(*columns, strict=True)),
    )


def _parse_distribution(axis: Axis) -> _Distribution:
    name, text = axis.names[0], axis.get_row(0)[0]
    match = _DISTRIBUTION.fullmatch(text)
    assert match is not None
    bounds = [parse_number(part.strip()) for part in match[2].split(",")]
    low, *rest = (math.nan if bound is None else float(bound) for bound in bounds)
    if len(rest) != 1 or not 0 < rest[0] - low < math.inf or (match[1] and low <= 0):
        raise InputError(
            f"{name}: {quote_value(text)} needs two {'positive ' * bool(match[1])}numbers in ascending "
            "order, as in uniform(0,0.5) or loguniform(1e-5,1e-1)"
        )
    return _Distribution(name, low, rest[0], bool(match[1]))


def _draw_integer(seed: int, stream: str, index: int, bound: int) -> int:
    """Return a pseudorandom integer in range(bound). The 64 extra bits make the modulo bias negligible."""
    digest = shake_256(f"{seed} {stream} {index}".encode()).digest(bound.bit_length() // 8 + 9)
    return int.from_bytes(digest) % bound


def _iter_permutation(seed: int, size: int, count: int) -> Iterator[int]:
    """Yield the first `count` items of a Fisher-Yates shuffle of range(size), storing only the swaps."""
    swaps: dict[int, int] = {}
    for index in range(count):
        other = index + _draw_integer(seed, "", index, size - index)
        yield swaps.get(other, other)
        swaps[other] = swaps.pop(index, index)


def _iter_distinct_values(distribution: _Distribution, seed: int, count: int) -> Iterator[str]:
    """Yield rounded values, and use full precision where rounding would repeat an earlier value."""
    seen: set[str] = set()
    for index in range(count):
        value = distribution.draw_value(seed, index, _SIGNIFICANT_DIGITS)
        if value in seen:
            value = distribution.draw_value(seed, index, _FULL_DIGITS)
        seen.add(value)
        yield value
