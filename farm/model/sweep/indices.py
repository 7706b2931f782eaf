"""Sets of task indices, such as `1-100:2,200`, stored as ranges so that their size does not matter."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, islice, pairwise
from math import gcd

from farm.errors import InputError
from farm.model import limits
from farm.model.values import parse_text, quote_value

_RANGE = re.compile(r"\s*([0-9]{1,18})(?:-([0-9]{1,18})(?::([0-9]{1,18}))?)?\s*")


class IndexSet:
    """Ascending indices, stored as non-overlapping ranges.

    `stride` is the step of a set that was given as a single range, and 1 otherwise. Each task of `1-3:2`
    covers two indices when arrays are paired, whereas each task of `1,3` covers one.
    """

    __slots__ = ("_count", "_offsets", "ranges", "stride")

    def __init__(self, ranges: Iterable[range], stride: int = 1) -> None:
        self.ranges = tuple(ranges)
        self.stride = stride
        *self._offsets, self._count = accumulate(map(len, self.ranges), initial=0)

    @classmethod
    def parse(cls, value: object) -> IndexSet:
        """Parse a string, an int, a range, or an iterable of those. Duplicate indices are removed."""
        if isinstance(value, IndexSet):
            return value
        is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes | range)
        items = value if is_collection and isinstance(value, Iterable) else [value]
        parts = list(islice(chain.from_iterable(map(_parse_item, items)), limits.INTERLEAVED_INDICES + 1))
        if not parts:
            raise InputError("there are no indices; give some, such as 1-100")
        if len(parts) == 1:
            return cls(parts, parts[0].step)
        if len(parts) > limits.INTERLEAVED_INDICES or len(parts := _merge_ranges(parts)) > limits.ARRAY_PARTS:
            raise InputError(f"more than {limits.ARRAY_PARTS:,} separate ranges; use --grid NAME=@FILE")
        return cls(parts)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.ranges)

    def __contains__(self, index: int) -> bool:
        part = self._find_range(index)
        return part >= 0 and index in self.ranges[part]

    def __getitem__(self, position: int) -> int:
        part = bisect_right(self._offsets, position) - 1
        return self.ranges[part][position - self._offsets[part]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IndexSet) and self.ranges == other.ranges

    def __hash__(self) -> int:
        return hash(self.ranges)

    def __str__(self) -> str:
        return ",".join(
            str(part[0]) if len(part) == 1 else f"{part[0]}-{part[-1]}" + f":{part.step}" * (part.step > 1)
            for part in self.ranges
        )

    def __repr__(self) -> str:
        return f"IndexSet({str(self)!r})"

    def find_positions(self, selected: IndexSet) -> list[range]:
        """Return the positions in this set of the indices in `selected`, as ascending stepped ranges."""
        positions = []
        for other in selected.ranges:
            for range_index in range(max(0, self._find_range(other[0])), self._find_range(other[-1]) + 1):
                part = self.ranges[range_index]
                if intersection := _intersect_ranges(part, other):
                    first, step = (
                        self._offsets[range_index] + part.index(intersection[0]),
                        intersection.step // part.step,
                    )
                    positions.append(range(first, first + len(intersection) * step, step))
        return positions

    def _find_range(self, index: int) -> int:
        """Return the position in `ranges` of the last range that starts at or before `index`, or -1."""
        return bisect_right(self.ranges, index, key=lambda part: part.start) - 1


def _parse_item(item: object) -> Iterator[range]:
    if isinstance(item, range):
        parts = [item if item.step > 0 else item[::-1]]
    else:
        parts = [_parse_range(text) for text in parse_text(item).split(",")]
    for part in filter(None, parts):
        if part[0] < 0 or max(part[-1], part.step) > limits.LARGEST_INDEX:
            raise InputError(
                f"{quote_value(item)} is out of range; indices go from 0 to {limits.LARGEST_INDEX:,}"
            )
        yield range(part[0], part[-1] + 1, part.step)


def _parse_range(text: str) -> range:
    match = _RANGE.fullmatch(text)
    if match is None:
        raise InputError(
            f"{quote_value(text)} is not an index or a range; write it like 1-100, 1-100:2 or 1,5,9"
        )
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first:
        raise InputError(f"the range {text} runs backwards; write {last}-{first}")
    if step == 0:
        raise InputError(f"the range {text} has a step of 0; use 1 or more")
    return range(first, last + 1, step)


def _merge_ranges(parts: list[range]) -> list[range]:
    """Sort `parts`, and merge those that overlap or are adjacent."""
    parts.sort(key=lambda part: part.start)
    if any(part.step > 1 for part in parts) and any(a[-1] >= b[0] for a, b in pairwise(parts)):
        if sum(map(len, parts)) > limits.INTERLEAVED_INDICES:
            raise InputError(
                "ranges with steps overlap and are too large to merge; use ranges that do not overlap"
            )
        parts = [range(index, index + 1) for index in sorted(set().union(*parts))]
    result = parts[:1]
    for part in parts[1:]:
        last = result[-1]
        gap = part[0] - last[-1]
        if gap <= 0:
            result[-1] = range(last[0], max(last[-1], part[-1]) + 1)
        elif gap == 1 and all(len(candidate) == 1 or candidate.step == 1 for candidate in (last, part)):
            result[-1] = range(last[0], part[-1] + 1)
        else:
            result.append(part)
    return result


def _intersect_ranges(a: range, b: range) -> range:
    """Return the intersection of two ascending ranges, using the Chinese remainder theorem."""
    divisor = gcd(a.step, b.step)
    if (b.start - a.start) % divisor:
        return range(0)
    period = b.step // divisor
    step_count = (b.start - a.start) // divisor * pow(a.step // divisor, -1, period) % period
    step, lowest = a.step * period, max(a.start, b.start)
    return range(lowest + (a.start + step_count * a.step - lowest) % step, min(a.stop, b.stop), step)
