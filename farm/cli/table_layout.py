"""Fit a table into the width of a terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

lazy from rich.cells import cell_len, chop_cells, set_cell_size

COLUMN_GAP = 2
_MIN_WRAPPED_WIDTH = 12


def get_display_width(text: str) -> int:
    """Return the number of terminal cells that `text` occupies."""
    return len(text) if text.isascii() else cell_len(text)


class ColumnSize(NamedTuple):
    """A column's widest cell. A flexible column may be wrapped, and an optional one may be omitted."""

    width: int
    is_flexible: bool
    is_optional: bool


def compute_widths(sizes: dict[int, ColumnSize], terminal_width: int) -> dict[int, int]:
    """Return the widths of the columns to show, by the keys of `sizes`.

    Optional columns are omitted first, then the widest flexible ones are narrowed, and then the last
    columns are omitted.
    """
    widths = {index: size.width for index, size in sizes.items()}
    minimums = {
        index: min(size.width, _MIN_WRAPPED_WIDTH) if size.is_flexible else size.width
        for index, size in sizes.items()
    }

    def compute_excess(candidate: dict[int, int]) -> int:
        return sum(candidate[index] + COLUMN_GAP for index in widths) - COLUMN_GAP - terminal_width

    for index, size in sizes.items():
        if size.is_optional and compute_excess(widths) > 0:
            del widths[index]
    while len(widths) > 1 and compute_excess(minimums) > 0:
        widths.popitem()
    widths = {index: min(width, terminal_width) for index, width in widths.items()}
    for _ in range(compute_excess(widths)):
        widths[
            max((index for index in widths if widths[index] > minimums[index]), key=widths.__getitem__)
        ] -= 1
    return widths


def _wrap_cell(cell: str, width: int | None, *, truncate: bool) -> list[str]:
    if width is None or get_display_width(cell) <= width:
        return [cell]
    if truncate:
        return [set_cell_size(cell, width - 1) + "…"]
    # textwrap counts characters, so a line of double-width characters must be split again.
    lines = textwrap.wrap(cell, width, break_on_hyphens=False)
    return [part for line in lines for part in chop_cells(line, width)]


def wrap_row(row: Sequence[str], limits: Sequence[int | None], *, truncate: bool) -> Iterator[list[str]]:
    """Yield the cells of each line of `row`. A cell that exceeds its limit is wrapped or truncated."""
    cells = (_wrap_cell(cell, limit, truncate=truncate) for cell, limit in zip(row, limits, strict=True))
    return map(list, zip_longest(*cells, fillvalue=""))
