"""The Cartesian product of a step's array and axes. Points are computed from their ordinals on demand."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from math import prod
from typing import Any
lazy from random import Random

from farm.errors import InputError
from farm.model import limits
from farm.model.sweep.axes import (
    Axis,
    ChunkFetcher,
    TableAxis,
    Where,
    group_into_ranges,
    load_axis,
    merge_adjacent_ranges,
)
from farm.model.sweep.indices import IndexSet


class Sweep:
    """The product of an optional array and any number of axes.

    The array varies slowest and the last axis fastest. A task's ordinal is its zero-based position in the
    product. Its index is its array element, or the ordinal plus 1 if there is no array. A subset of a sweep
    without an array has `indices` instead, one for each task.
    """

    def __init__(
        self, array: IndexSet | None = None, axes: Sequence[Axis] = (), indices: IndexSet | None = None
    ) -> None:
        self.explicit_indices = indices
        self.array = array
        self.axes = tuple(axes)
        self.names = tuple(name for axis in axes for name in axis.names)
        self.list_names = tuple(name for axis in axes for name in axis.list_names)
        """The parameters that have one item for each row of a `--group-by` group."""
        self.warnings: list[str] = []
        """Messages about sources that are valid but probably a mistake. They are not stored."""
        self.is_sweep = array is not None or bool(axes)
        self._grid_size = prod(axis.count for axis in axes)
        self._total = self._grid_size * (1 if array is None else len(array))
        if self._total > limits.TASKS_PER_JOB:
            count = f"{self._total:,}" if self._total < 10**24 else "over 10^24"
            raise InputError(
                f"the sweep has {count} tasks and a job may have {limits.TASKS_PER_JOB:,}; "
                "use fewer values or split it over several jobs"
            )
        if len(self.names) > limits.PARAMETERS:
            raise InputError(f"the sweep has more than {limits.PARAMETERS:,} parameters; use fewer")
        if len(set(self.names)) < len(self.names):
            duplicate = next(name for name in self.names if self.names.count(name) > 1)
            raise InputError(f"the parameter {duplicate} is given twice; list its values once, or rename one")
        self._indices: range | IndexSet = indices or range(1, self._total + 1)
        if array is not None:
            self._indices = array.ranges[0] if len(array.ranges) == 1 else array
        self._per_index = 1 if array is None else self._grid_size
        self._strides = [
            (axis, prod(a.count for a in axes[number + 1 :])) for number, axis in enumerate(axes)
        ]

    def __len__(self) -> int:
        return self._total

    def __repr__(self) -> str:
        return f"<Sweep of {self._total} over {self.text or 'nothing'}>"

    @property
    def text(self) -> str:
        """A summary for display: `index 1-10 x lr (3) x sample, file (96)`."""
        array = [] if self.array is None else [f"index {self.array}"]
        return " x ".join(array + [f"{', '.join(axis.names)} ({axis.count})" for axis in self.axes])

    def get_point(self, ordinal: int) -> tuple[int, dict[str, str]]:
        """Return the index and the parameters of the task at `ordinal`."""
        params: dict[str, str] = {}
        for axis, stride in self._strides:
            params.update(zip(axis.names, axis.get_row(ordinal // stride % axis.count), strict=True))
        return self._indices[ordinal // self._per_index], params

    def get_axis(self, name: str) -> Axis:
        """Return the axis that defines the parameter `name`."""
        return next(axis for axis in self.axes if name in axis.names)

    def iter_indices(self) -> Iterator[int]:
        """Yield each task's index, in ordinal order."""
        return (index for index in self._indices for _ in range(self._per_index))

    def iter_column(self, name: str) -> Iterator[str]:
        """Yield each task's value of the parameter `name`, in ordinal order."""
        axis, stride = next(level for level in self._strides if name in level[0].names)
        for _ in range(self._total // (axis.count * stride)):
            for value in axis.iter_column(name):
                yield from repeat(value, stride)

    def to_dict(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Return the stored form, and the table chunks that it refers to, by digest."""
        data: dict[str, Any] = {}
        chunks: dict[str, bytes] = {}
        if self.array is not None:
            data["array"] = [[part.start, part.stop, part.step] for part in self.array.ranges]
            data["stride"] = self.array.stride
        if self.explicit_indices:
            data["indices"] = [[part.start, part.stop, part.step] for part in self.explicit_indices.ranges]
        for axis in self.axes:
            data.setdefault("axes", []).append(axis.stored_form)
            chunks |= axis.read_chunks()
        return data, chunks

    @classmethod
    def from_dict(cls, data: dict[str, Any], fetch: ChunkFetcher) -> Sweep:
        """Invert `to_dict`. `fetch` is called for a chunk only when one of its rows is read."""
        array = None
        if "array" in data:
            array = IndexSet((range(*part) for part in data["array"]), data["stride"])
        indices = IndexSet(range(*part) for part in data["indices"]) if "indices" in data else None
        return cls(array, [load_axis(axis, fetch) for axis in data.get("axes", ())], indices)

    def select_subset(self, ordinals: Sequence[int]) -> Sweep:
        """Return a sweep of the tasks at the ascending `ordinals`, with the same indices and parameters."""
        indices = list(dict.fromkeys(self._indices[ordinal // self._per_index] for ordinal in ordinals))
        ranges = group_into_ranges(indices)
        if self.array is None:
            rows = (list(self.get_point(ordinal)[1].values()) for ordinal in ordinals)
            return Sweep(None, [TableAxis.from_rows(self.names, rows, self.list_names)], IndexSet(ranges))
        array = IndexSet(ranges, self.array.stride)
        positions = sorted({ordinal % self._per_index for ordinal in ordinals})
        if len(indices) * len(positions) > len(ordinals):
            raise InputError(
                "the selected tasks are not every combination of their indices and parameters; "
                "select by index or with --where, or resubmit the whole job with --skip-done"
            )
        if len(positions) == self._per_index:
            return Sweep(array, self.axes)
        return Sweep(array, Sweep(None, self.axes).select_subset(positions).axes)

    def select_ordinals(self, indices: IndexSet | None = None, where: Where | None = None) -> Iterator[range]:
        """Return the ordinals of the tasks that match both `indices` and `where`, as ascending ranges."""
        where = {name if name in self.names else name + "_": texts for name, texts in (where or {}).items()}
        if not where.keys() <= set(self.names):
            return iter(())
        levels: list[tuple[int, list[range] | None]] = []
        if self.array is not None:
            levels.append((self._grid_size, None if indices is None else self.array.find_positions(indices)))
        for axis, stride in self._strides:
            axis_filter = {name: where[name] for name in axis.names if name in where}
            if axis.count > 1 or axis_filter:
                levels.append((stride, axis.find_positions(axis_filter) if axis_filter else None))
        if any(positions == [] for _, positions in levels):
            return iter(())
        while levels and levels[-1][1] is None:
            levels.pop()
        ordinal_ranges = _select_in_block(range(self._total), levels)
        if indices is not None and self.array is None:
            own_indices = self.explicit_indices or IndexSet([range(1, self._total + 1)])
            ordinal_ranges = _intersect_ranges(
                ordinal_ranges, _expand_steps(own_indices.find_positions(indices))
            )
        return merge_adjacent_ranges(ordinal_ranges)

    def sample_evenly(self, count: int) -> list[int]:
        """Return `count` ascending ordinals that cover each axis evenly and include both of its ends.

        The positions on each axis are shuffled with a fixed seed, as in Latin hypercube sampling.
        """
        if count >= self._total or count < 2:
            return list(range(min(count, self._total)))
        shuffle = Random(0).shuffle
        sizes = [(axis.count, stride) for axis, stride in self._strides]
        ordinals = [0] * count
        for size, stride in [(self._total // self._grid_size, self._grid_size), *sizes]:
            inner = [
                number * size // count if size < count else number * (size - 1) // (count - 1)
                for number in range(1, count - 1)
            ]
            shuffle(inner)
            ordinals = [
                ordinal + position * stride
                for ordinal, position in zip(ordinals, [0, *inner, size - 1], strict=True)
            ]
        sample = set(ordinals)
        for ordinal in ordinals:
            while len(sample) < count and ordinal in sample:
                ordinal = (ordinal + 1) % self._total
            if len(sample) < count:
                sample.add(ordinal)
        return sorted(sample)


def _expand_steps(ranges: Iterable[range]) -> Iterator[range]:
    """Yield `ranges`, with each stepped range split into single-element ranges."""
    for part in ranges:
        if part.step == 1:
            yield part
        else:
            yield from (range(number, number + 1) for number in part)


def _select_in_block(block: range, levels: Sequence[tuple[int, list[range] | None]]) -> Iterator[range]:
    """Yield the ranges within `block` that are at a selected position on every level.

    Each of `levels` is a stride and the selected positions, where None selects all.
    """
    if not levels:
        yield block
        return
    stride, positions = levels[0]
    for position_range in _expand_steps(positions or [range(len(block) // stride)]):
        if len(levels) == 1:
            yield block[position_range.start * stride : position_range.stop * stride]
        else:
            for position in position_range:
                yield from _select_in_block(block[position * stride : (position + 1) * stride], levels[1:])


def _intersect_ranges(left: Iterator[range], right: Iterator[range]) -> Iterator[range]:
    """Yield the intersection of two ascending sequences of ranges."""
    a, b = next(left, None), next(right, None)
    while a is not None and b is not None:
        if intersection := range(max(a.start, b.start), min(a.stop, b.stop)):
            yield intersection
        if a.stop <= b.stop:
            a = next(left, None)
        else:
            b = next(right, None)
