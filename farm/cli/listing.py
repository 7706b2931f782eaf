"""Write listings as a table, JSON Lines or CSV. All three formats stream in constant memory."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache
from itertools import chain, islice
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple
lazy import csv
lazy import json
lazy import shutil

import typer

from farm.cli.declaration import declare_option_group
from farm.cli.table_layout import COLUMN_GAP, ColumnSize, compute_widths, get_display_width, wrap_row
from farm.display.text import colorize_state, escape_control_characters, format_count, supports_color
from farm.errors import InputError
from farm.model.records import to_json_value
from farm.model.sweep.parameters import NUMBER

OutputFormat = Literal["table", "json", "csv"]

_WIDTH_SAMPLE_ROWS = 1000
_MAX_PADDED_WIDTH = 60
_LINES_PER_WRITE = 250
_UNESCAPED_TYPES = frozenset({int, float, bool, type(None)})
# Lone surrogates, which JSON allows, except those that encode the bytes of a name that is not UTF-8.
_LONE_SURROGATE = r"[\ud800-\udc7f\udd00-\udfff]"


def _choose_output_format(json: bool, csv: bool) -> OutputFormat:
    if json and csv:
        raise InputError("--json and --csv are mutually exclusive")
    return "json" if json else "csv" if csv else "table"


with_output_format = declare_option_group(
    "output_format",
    _choose_output_format,
    {
        "json": (bool, typer.Option(False, "--json", help="Write JSON Lines.")),
        "csv": (bool, typer.Option(False, "--csv", help="Write CSV.")),
    },
)
"""Provides a command's parameter `output_format: OutputFormat`."""


class Column(NamedTuple):
    """A table column. The column with the heading STATE is coloured."""

    heading: str
    text: Callable[[Any], str]
    right: bool = False
    width: int = 0
    """The minimum width, for tables whose rows cannot be measured in advance."""
    optional: bool = False
    """Whether the column is omitted on a terminal that is too narrow, before any cell is wrapped."""


class Listing(NamedTuple):
    """The layout of one record type: its attributes for JSON and CSV, and its columns for tables."""

    fields: Sequence[str]
    columns: Sequence[Column]

    def write(self, records: Iterable[Any], output_format: OutputFormat, *, live: bool = False) -> None:
        """Write `records` to stdout. With `live`, flush each one as soon as it arrives."""
        if output_format == "table":
            lines = format_table_lines(self.columns, records, sample_size=0 if live else _WIDTH_SAMPLE_ROWS)
        else:
            render = format_json_lines if output_format == "json" else format_csv_lines
            lines = render(self.fields, map(attrgetter(*self.fields), records))
        write_lines(lines, live=live)


def write_lines(lines: Iterable[str], *, live: bool = False) -> None:
    """Write `lines` to stdout in batches, since each write is a system call if PYTHONUNBUFFERED is set."""
    batch: list[str] = []

    def write_batch() -> None:
        text = "\n".join([*batch, ""])
        batch.clear()
        sys.stdout.write(text)

    try:
        for line in lines:
            batch.append(line)
            if live or len(batch) == _LINES_PER_WRITE:
                write_batch()
                sys.stdout.flush()
    finally:
        write_batch()


@cache
def get_json_encoder() -> Callable[[Any], str]:
    """Return a function that encodes JSON values, datetimes and the model's records as one line."""
    return json.JSONEncoder(default=to_json_value, check_circular=False).encode


def format_json_lines(fields: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    encode = get_json_encoder()
    return (encode(dict(zip(fields, row, strict=True))) for row in rows)


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        # Spreadsheets evaluate a cell that starts like a formula. A leading apostrophe marks it as text.
        formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
        text = (
            value if value.isascii() else re.sub(_LONE_SURROGATE, lambda match: ascii(match[0])[1:-1], value)
        )
        return f"'{text}" if formula and not re.fullmatch(NUMBER, text) else text
    return to_json_value(value) if isinstance(value, datetime) else get_json_encoder()(value)


def format_csv_lines(fields: Sequence[str], rows: Iterable[Iterable[Any]]) -> Iterator[str]:
    """Yield a header and the rows. Mappings and lists are written as JSON within their cell."""
    # The default CRLF terminator makes the writer quote cells with CR or LF. It is then removed.
    line = csv.writer(SimpleNamespace(write=lambda text: text[:-2])).writerow
    for row in chain([fields], rows):
        # Fast path: ASCII text that starts with a digit, a slash or any character from "A" on is not a
        # formula.
        yield line(
            [
                cell
                if type(cell) in _UNESCAPED_TYPES
                or (type(cell) is str and cell.isascii() and (cell >= "A" or "/" <= cell < ":"))
                else _format_csv_cell(cell)
                for cell in row
            ]
        )


def format_table_lines(
    columns: Sequence[Column],
    records: Iterable[Any],
    *,
    sample_size: int = _WIDTH_SAMPLE_ROWS,
    truncate: bool = False,
) -> Iterator[str]:
    """Yield a heading and aligned rows. The first `sample_size` rows set the widths, which may grow later.

    On a terminal, the table is fitted to its width. With `truncate`, each record then takes a single line.
    """
    texts = [column.text for column in columns]
    rows = ([text(record) or "-" for text in texts] for record in records)
    sample = [[column.heading for column in columns], *islice(rows, sample_size)]
    if sys.stdout.isatty():
        is_complete = 0 < len(sample) - 1 < sample_size
        return _format_terminal_table(columns, sample, rows, is_complete=is_complete, truncate=truncate)
    widths = [
        max(
            column.width,
            *(
                min(get_display_width(escape_control_characters(row[index])), _MAX_PADDED_WIDTH)
                for row in sample
            ),
        )
        for index, column in enumerate(columns)
    ]
    return _align_rows(columns, widths, chain(sample, rows), _MAX_PADDED_WIDTH)


def _format_terminal_table(
    columns: Sequence[Column],
    sample: list[list[str]],
    other_rows: Iterable[list[str]],
    *,
    is_complete: bool,
    truncate: bool,
) -> Iterator[str]:
    """Yield lines that fit the terminal. `sample` has the headings, and all rows if `is_complete`."""
    terminal_width = shutil.get_terminal_size().columns
    sizes = {
        index: ColumnSize(
            max(column.width, *(get_display_width(escape_control_characters(row[index])) for row in sample)),
            is_flexible=index > 0 and not column.right,
            is_optional=column.optional,
        )
        for index, column in enumerate(columns)
        if not (is_complete and all(row[index] == "-" for row in sample[1:]))
    }
    widths = compute_widths(sizes, terminal_width)
    limits = {index: width if width < sizes[index].width else None for index, width in widths.items()}
    if widths and sizes[last := max(widths)].is_flexible:
        # The last column takes the remaining width, since rows after the sample may be wider.
        limits[last] = terminal_width - sum(widths[index] + COLUMN_GAP for index in widths if index != last)
    lines = (
        line
        for row in chain(sample, other_rows)
        for line in wrap_row(
            [escape_control_characters(row[index]) for index in widths],
            list(limits.values()),
            truncate=truncate,
        )
    )
    yield from _align_rows([columns[index] for index in widths], list(widths.values()), lines, terminal_width)
    if omitted_count := sum(index not in widths and not size.is_optional for index, size in sizes.items()):
        yield f"Too narrow for {format_count(omitted_count, 'more column')}; --csv or `| less -S` shows all."


def _align_rows(
    columns: Sequence[Column], widths: list[int], rows: Iterable[list[str]], max_width: int
) -> Iterator[str]:
    """Yield `rows` padded to `widths`, which grow up to `max_width` when a cell is wider."""
    headings, right = [column.heading for column in columns], [column.right for column in columns]
    state_index = headings.index("STATE") if "STATE" in headings and supports_color(sys.stdout) else None
    pattern, length = _build_row_format(widths, right)
    for row in rows:
        # Fast path: most rows are printable ASCII that fits, and need no work per cell.
        line = pattern % tuple(row)
        if len(line) != length or not (line.isascii() and line.isprintable()) or state_index is not None:
            for index, cell in enumerate(map(escape_control_characters, row)):
                padding = widths[index] - get_display_width(cell)
                row[index] = " " * padding + cell if right[index] else cell + " " * padding
                if padding < 0 and widths[index] != max_width:
                    widths[index] = min(widths[index] - padding, max_width)
                    pattern, length = _build_row_format(widths, right)
            if state_index is not None:
                row[state_index] = colorize_state(row[state_index])
            line = "  ".join(row)
        yield line.rstrip()


def _build_row_format(widths: Sequence[int], right: Sequence[bool]) -> tuple[str, int]:
    """Return a %-format that pads a row, and the length of its result if every cell fits."""
    cells = (f"%{width if to_right else -width}s" for width, to_right in zip(widths, right, strict=True))
    return "  ".join(cells), sum(widths) + 2 * (len(widths) - 1)
