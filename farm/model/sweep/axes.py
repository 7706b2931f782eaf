"""The axes of a sweep: arithmetic sequences of numbers, and tables of text."""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate
from typing import TypedDict

from farm.errors import InputError
from farm.model import limits
from farm.model.sweep.parameters import ValueIndex, parse_number
from farm.model.units import format_size
from farm.model.values import count_bytes

type ChunkFetcher = Callable[[str], bytes]
"""A function that returns the chunk with a given digest."""
type Where = Mapping[str, Sequence[str]]
"""The accepted values of each parameter, as `--where` gives them."""
LIST_SEPARATOR = "\n"
"""Separates the items in the value of a list parameter, which has one for each row of a group."""
_INLINE_BYTES = 2048
_CACHED_CHUNKS = 4
_CACHED_SEARCHES = 16
_SEARCH_CACHE: dict[object, list[range]] = {}


class StoredAxis(TypedDict, total=False):
    """The stored form of an axis.

    A NumberAxis has `name` and `numbers`. A TableAxis has `names`, and either inline `cells` in row order or
    the digests of its `chunks` with their row counts in `sizes`. `lists` names its list parameters.
    """

    name: str
    numbers: list[str]
    names: list[str]
    cells: list[str]
    chunks: list[str]
    sizes: list[int]
    lists: list[str]


@dataclass(frozen=True, slots=True)
class NumberAxis:
    """Evenly spaced decimals, stored as integer multiples of 10**-scale so that they are exact."""

    name: str
    first: int
    step: int
    count: int
    scale: int = 0
    places: int = 0
    """The minimum number of decimal places."""
    width: int = 0
    """The minimum number of digits before the decimal point, padded with zeros."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def list_names(self) -> tuple[str, ...]:
        return ()

    def get_row(self, position: int) -> Sequence[str]:
        """Return the formatted value at `position` as a row with one cell."""
        number = self.first + position * self.step
        integer_part, fraction = divmod(abs(number), 10**self.scale)
        decimals = str(fraction).zfill(self.scale).rstrip("0").ljust(self.places, "0")
        return ("-" * (number < 0) + str(integer_part).zfill(self.width) + "." * bool(decimals) + decimals,)

    def iter_column(self, name: str) -> Iterator[str]:
        """Yield all values in order."""
        return (self.get_row(position)[0] for position in range(self.count))

    def find_positions(self, where: Where) -> list[range]:
        """Return the positions of the values that `where` accepts."""
        numbers = (parse_number(part) for text in where[self.name] for part in text.split(","))
        positions = {
            (Fraction(number) * 10**self.scale - self.first) / self.step
            for number in numbers
            if number is not None
        }
        return group_into_ranges(
            sorted(
                int(position)
                for position in positions
                if position.denominator == 1 and 0 <= position < self.count
            )
        )

    @property
    def stored_form(self) -> StoredAxis:
        """The stored form. The numbers are strings, since they may not fit in 64 bits."""
        numbers = (self.first, self.step, self.count, self.scale, self.places, self.width)
        return {"name": self.name, "numbers": [str(number) for number in numbers]}

    def read_chunks(self) -> dict[str, bytes]:
        """Return no chunks, since the stored form is complete."""
        return {}


class TableAxis:
    """Rows of text. A small table is stored inline, and a larger one in chunks that are fetched on demand."""

    def __init__(self, stored_form: StoredAxis, fetch: ChunkFetcher) -> None:
        self.names: tuple[str, ...] = tuple(stored_form["names"])
        self.list_names: tuple[str, ...] = tuple(stored_form.get("lists", ()))
        self.stored_form = stored_form
        self.warnings: list[str] = []
        """Messages about values that are valid but probably a mistake."""
        self._fetch = fetch
        self._get_chunk: Callable[[int], list[str]]
        if "cells" in stored_form:
            sizes = [len(stored_form["cells"]) // len(self.names)]
            self._get_chunk = lambda _: stored_form["cells"]
        else:
            sizes = stored_form["sizes"]
            self._get_chunk = lru_cache(_CACHED_CHUNKS)(
                lambda chunk_index: json.loads(fetch(stored_form["chunks"][chunk_index]))
            )
        *self._offsets, self.count = accumulate(sizes, initial=0)

    @classmethod
    def from_rows(
        cls, names: Sequence[str], rows: Iterable[Sequence[str]], list_names: Sequence[str] = ()
    ) -> TableAxis:
        """Build a table, encoding `rows` incrementally so that memory use stays near their size in bytes."""
        if len(names) > limits.PARAMETERS:
            raise InputError(
                f"the table has more than {limits.PARAMETERS:,} columns; keep those that tasks need"
            )
        packed: list[tuple[bytes, int]] = []
        cells: list[str] = []
        total = pending = 0
        for count, row in enumerate(rows, 1):
            size = count_bytes("".join(row)) + 3 * len(row)
            total += size
            if size > limits.ROW_BYTES or total > limits.TABLE_BYTES or count > limits.TABLE_ROWS:
                raise _make_size_error(count, size)
            if pending + size > limits.CHUNK_BYTES:
                packed.append((_encode_cells(cells), len(cells) // len(names)))
                cells, pending = [], 0
            cells += row
            pending += size
        if not cells:
            raise InputError("there are no values, so there would be no tasks; give at least one")
        stored_form: StoredAxis = {"names": list(names)}
        if list_names:
            stored_form["lists"] = list(list_names)
        if total <= _INLINE_BYTES:
            stored_form["cells"] = cells
            return cls(stored_form, dict[str, bytes]().__getitem__)
        packed.append((_encode_cells(cells), len(cells) // len(names)))
        digests = [sha256(data).hexdigest() for data, _ in packed]
        chunks = {digest: data for digest, (data, _) in zip(digests, packed, strict=True)}
        stored_form["chunks"], stored_form["sizes"] = digests, [size for _, size in packed]
        return cls(stored_form, chunks.__getitem__)

    def get_row(self, position: int) -> Sequence[str]:
        """Return the values at `position`, in the order of `names`."""
        chunk_index = bisect_right(self._offsets, position) - 1
        start = (position - self._offsets[chunk_index]) * len(self.names)
        return self._get_chunk(chunk_index)[start : start + len(self.names)]

    def iter_column(self, name: str) -> Iterator[str]:
        """Yield the values of the parameter `name` in order."""
        for chunk_index in range(len(self._offsets)):
            yield from self._get_chunk(chunk_index)[self.names.index(name) :: len(self.names)]

    def iter_rows(self, names: Iterable[str]) -> Iterator[tuple[str, ...]]:
        """Yield each row's values of the parameters `names`."""
        return zip(*map(self.iter_column, names), strict=True)

    def find_positions(self, where: Where) -> list[range]:
        """Return the positions of the rows that have an accepted value in every column of `where`."""
        if "chunks" not in self.stored_form:
            return self._search_rows(where)
        # `farm wait` repeats the search on every poll. Chunks are immutable, so the result can be cached.
        key = self.names, *self.stored_form["chunks"], *((name, *texts) for name, texts in where.items())
        if (found := _SEARCH_CACHE.get(key)) is None:
            if len(_SEARCH_CACHE) >= _CACHED_SEARCHES:
                _SEARCH_CACHE.clear()
            found = _SEARCH_CACHE[key] = self._search_rows(where)
        return found

    def _search_rows(self, where: Where) -> list[range]:
        """Index the candidate values in one pass over the chunks, then select the matches with ValueIndex."""
        positions: dict[str, dict[str, list[int]]] = {name: {} for name in where}
        words = {name: {*texts, *",".join(texts).split(",")} for name, texts in where.items()}
        numbers = {name: set(map(parse_number, words[name])) - {None} for name in where}
        for chunk_index, offset in enumerate(self._offsets):
            for name in where:
                cells = self._get_chunk(chunk_index)[self.names.index(name) :: len(self.names)]
                candidates = words[name].intersection(cells)
                if numbers[name]:
                    candidates.update(value for value in set(cells) if parse_number(value) in numbers[name])
                for position, value in enumerate(cells if candidates else (), offset):
                    if value in candidates:
                        positions[name].setdefault(value, []).append(position)
        matches: list[set[int]] = []
        for name, texts in where.items():
            find_equal = ValueIndex(positions[name]).find_equal
            accepted = {
                value
                for text in texts
                for value in find_equal(text)
                or (value for part in text.split(",") for value in find_equal(part))
            }
            matches.append({position for value in accepted for position in positions[name][value]})
        return group_into_ranges(sorted(set.intersection(*matches)))

    def read_chunks(self) -> dict[str, bytes]:
        """Return the content of each chunk by its digest."""
        return {digest: self._fetch(digest) for digest in self.stored_form.get("chunks", ())}


type Axis = NumberAxis | TableAxis


def load_axis(stored_form: StoredAxis, fetch: ChunkFetcher) -> Axis:
    """Build an axis from its stored form."""
    return (
        NumberAxis(stored_form["name"], *map(int, stored_form["numbers"]))
        if "numbers" in stored_form
        else TableAxis(stored_form, fetch)
    )


def group_into_ranges(positions: Iterable[int]) -> list[range]:
    """Group ascending `positions` into ranges of consecutive integers."""
    return list(merge_adjacent_ranges(range(position, position + 1) for position in positions))


def merge_adjacent_ranges(ranges: Iterable[range]) -> Iterator[range]:
    """Merge the adjacent ranges among the ascending `ranges`."""
    start = stop = 0
    for part in ranges:
        if part.start != stop:
            if stop > start:
                yield range(start, stop)
            start = part.start
        stop = part.stop
    if stop > start:
        yield range(start, stop)


def _encode_cells(cells: list[str]) -> bytes:
    # json.loads decodes bytes with surrogatepass, so file names that are not UTF-8 survive a round trip.
    return json.dumps(cells, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "surrogatepass")


def _make_size_error(count: int, size: int) -> InputError:
    if size > limits.ROW_BYTES:
        return InputError(
            f"row {count:,} is over {format_size(limits.ROW_BYTES)}; pass large values in files"
        )
    return InputError(
        f"the table has more than {limits.TABLE_ROWS:,} rows or {format_size(limits.TABLE_BYTES)}; "
        "split it over several jobs"
    )
