"""Parse CSV and TSV files, including spreadsheet exports: detect the delimiter, the header and the rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice, tee

from farm.errors import InputError
from farm.model import limits
from farm.model.sweep.parameters import BUILT_IN_NAMES, normalize_parameter_name, parse_number
from farm.model.values import quote_value

DELIMITERS = "\t,;|"
SAMPLE_LINES = 100
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9][0-9. \u00a0\u202f]*,[0-9]+(?:[eE][+-]?[0-9]+)?")
_GROUPED_NUMBER = re.compile(r"[+-]?[0-9][0-9.'\s]*")
_MISSING_VALUES = frozenset(["", "-", "na", "n/a", "nan"])
_UNIT = re.compile(r"\s*(-|[(\[].*[)\]])?\s*")
_TOTAL = re.compile(r"\s*(grand |sub)?(totals?|sum|summe|gesamt|totale?|totaal)[\s:]*", re.IGNORECASE)
_FILE_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,7}$")
_FORMAT_HINT = "remove it, or name the format to keep it, as in --each csv:FILE"
type Row = tuple[int, list[str]]
"""The number of the line on which a row starts, and its cells."""


def find_delimiter(sample: Sequence[str]) -> str | None:
    """Return the delimiter that gives the most rows of equal width, or None if most lines have none."""
    scores = {}
    for delimiter in DELIMITERS:
        try:
            rows = [row for row in csv.reader(sample, delimiter=delimiter) if _get_used_width(row)]
        except csv.Error:
            continue
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if widths and 2 * widths.total() >= len(rows):
            width, count = widths.most_common(1)[0]
            scores[delimiter] = (count, delimiter == "\t", width)
    return max(scores, key=scores.__getitem__, default=None)


def has_header(sample: Sequence[str], delimiter: str) -> bool:
    """Return True if the first row with several cells holds names, and not paths or numbers."""
    rows = (row for row in csv.reader(sample, delimiter=delimiter) if _count_nonblank(row) > 1)
    return all(re.fullmatch(r"[\s#]*([^\W\d][\w ()%-]*)?\s*", cell) for cell in next(rows, ["/"]))


def read_sheet(
    lines: Iterable[str], delimiter: str, *, detected: bool, default_delimiter: str
) -> tuple[list[str], Iterator[list[str]]]:
    """Return the column names and an iterator over the rows.

    `detected` is True if the user did not name the format. `default_delimiter` is the one that the file's
    extension implies.
    """
    lines, lookahead = tee(lines)
    first_rows = list(islice(_iter_rows(lookahead, delimiter), SAMPLE_LINES))
    if not first_rows:
        raise InputError("the file is empty; give a header and at least one row")
    index = _find_header(first_rows)
    line, header = first_rows[index]
    headings = header[: _get_used_width(header)]
    has_title = (
        index
        and first_rows[index - 1][0] == line - 1
        and not first_rows[index - 1][1][0].startswith(("#", "sep="))
    )
    if (
        has_title
        and detected
        and delimiter not in (default_delimiter, "\t")
        and _is_single_name(first_rows[index - 1][1])
    ):
        raise InputError(
            f"line {line - 1} may be a title, or the header of one column whose values hold {delimiter!r}; "
            "remove the title, or name the format, as in --each "
            f"{'csv' if default_delimiter == ',' else 'tsv'}:FILE"
        )
    has_file_names = detected and any(
        _has_file_names(headings, row) for _, row in first_rows[index + 1 : index + 2]
    )
    if has_file_names or all(parse_number(cell.strip()) is not None or "/" in cell for cell in headings):
        raise InputError(
            f"line {line} holds values, not names; add a header, or name the columns with --columns"
        )
    # In a wider table, numbers are common names for all but the first column, as years are.
    if has_title and _has_number(headings if len(headings) == 2 else headings[:1]):
        raise _make_ambiguous_title_error(line - 1)
    # Whitespace around the headings indicates manual alignment. Otherwise it is part of the values.
    padded = any(heading != heading.strip() for heading in headings)
    body: Iterable[Row] = dropwhile(lambda row: row[0] <= line, _iter_rows(lines, delimiter, padded=padded))
    if detected:
        body = _reject_units_and_totals(_reject_decimal_commas(body) if delimiter == ";" else body)
    return normalize_headings(headings), _validate_rows(body, headings, padded=padded)


def read_headerless_sheet(
    lines: Iterable[str], delimiter: str, columns: Sequence[str], *, detected: bool
) -> Iterator[list[str]]:
    """Return an iterator over the rows of a sheet whose `columns` the user named."""
    rows = _iter_rows(lines, delimiter)
    if detected and delimiter == ";":
        rows = _reject_decimal_commas(rows)
    return _validate_rows(rows, list(columns), padded=False, header_name="--columns")


def normalize_headings(headings: Sequence[str]) -> list[str]:
    """Convert `headings` to parameter names, and reject duplicates."""
    names: dict[str, str] = {}
    for number, heading in enumerate(headings, 1):
        name = normalize_parameter_name(heading) or f"column_{number}"
        name += "_" * (name in BUILT_IN_NAMES)
        if name in names:
            raise InputError(
                f"columns {quote_value(names[name])} and {quote_value(heading)} have the same name; "
                "rename one"
            )
        if len(name) > limits.NAME_LENGTH:
            raise InputError(f"the name of column {number} is over {limits.NAME_LENGTH} letters; shorten it")
        names[name] = heading
    return list(names)


def _iter_rows(lines: Iterable[str], delimiter: str, *, padded: bool = False) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=padded)
    line = 1
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'line {line}: {error}; close each quote, and write a quote in a cell as ""'
        ) from None


def _count_nonblank(row: Sequence[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _get_used_width(row: Sequence[str]) -> int:
    """Return the number of cells up to and including the last non-blank one."""
    return max((number for number, cell in enumerate(row, 1) if cell.strip()), default=0)


def _find_header(first_rows: Sequence[Row]) -> int:
    """Return the header's index in `first_rows`.

    Title rows are skipped: single cells, comments, and narrow rows that a blank line separates from the
    table.
    """
    if 2 * sum(len(row) > 1 for _, row in first_rows) < len(first_rows) or all(
        _count_nonblank(row) < 2 for _, row in first_rows
    ):
        return _find_single_column_header(first_rows)
    widest = max(_get_used_width(row) for _, row in first_rows)
    first = next(index for index, (_, row) in enumerate(first_rows) if _count_nonblank(row) > 1)
    first_full_row = next(
        index for index, (_, row) in enumerate(first_rows) if _get_used_width(row) == widest
    )
    if first_full_row < first and _is_last_column_heading(first_rows[first_full_row : first_full_row + 3]):
        return first_full_row
    if first < first_full_row < len(first_rows) - 1:
        is_separated = first_rows[first_full_row][0] > first_rows[first_full_row - 1][0] + 1
        if is_separated or all(row[0].startswith("#") for _, row in first_rows[:first_full_row]):
            return first_full_row
    return first


def _is_last_column_heading(rows: Sequence[Row]) -> bool:
    """Return True if the first row's only cell is a heading, as pandas and R write for a column with an
    index.
    """
    (line, _), (next_line, first), *rest = rows
    if next_line > line + 1:
        return parse_number(first[0].strip()) is not None
    if not _has_number(first) and any(_has_number(row) for _, row in rest):
        raise _make_ambiguous_title_error(line)
    return True


def _make_ambiguous_title_error(line: int) -> InputError:
    return InputError(
        f"line {line} may be a title, or a header that lacks names; remove the title, or name every column"
    )


def _is_single_name(row: Sequence[str]) -> bool:
    return len(row) == 1 and row[0].strip().isidentifier()


def _has_file_names(row: Sequence[str], below: Sequence[str]) -> bool:
    """Return True if a cell has the same file extension as the cell below, as with `a.fq` and `b.fq`."""
    extensions = (_FILE_EXTENSION.search(cell.strip()) for cell in row)
    return any(
        extension and cell.strip().endswith(extension[0])
        for extension, cell in zip(extensions, below, strict=False)
    )


def _has_number(row: Sequence[str]) -> bool:
    return any(parse_number(cell.strip()) is not None for cell in row)


def _find_single_column_header(first_rows: Sequence[Row]) -> int:
    """Return the header's index in a table with one column.

    A title is recognized only as a comment, or as phrases above the only blank lines.
    """
    start = next((n for n, (_, row) in enumerate(first_rows) if not row[0].startswith(("# ", "sep="))), 0)
    gaps = [n for n in range(start + 1, len(first_rows)) if first_rows[n][0] > first_rows[n - 1][0] + 1]
    if (
        len(gaps) == 1
        and gaps[0] < len(first_rows) - 1
        and all(" " in row[0] for _, row in first_rows[start : gaps[0]])
    ):
        return gaps[0]
    return start


def _reject_units_and_totals(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield `rows`, but reject a units row below the header or a final totals row."""
    rows = iter(rows)
    first_rows = list(islice(rows, 2))
    if len(first_rows) == 2 and _is_units_row(first_rows[0][1], first_rows[1][1]):
        raise InputError(f"line {first_rows[0][0]} looks like a row of units; {_FORMAT_HINT}")
    last = None
    for last in chain(first_rows, rows):
        yield last
    if last is not None and last not in first_rows[:1] and len(last[1]) > 1 and _TOTAL.fullmatch(last[1][0]):
        raise InputError(f"line {last[0]} looks like a row of totals; {_FORMAT_HINT}")


def _is_units_row(row: Sequence[str], below: Sequence[str]) -> bool:
    """Return True if `row` has text above each number of `below`, and only units or blanks elsewhere."""
    return all(
        parse_number(cell.strip()) is None
        if parse_number(value.strip()) is not None
        else _UNIT.fullmatch(cell)
        for cell, value in zip(row, below, strict=False)
    ) and {parse_number(value.strip()) is None for value in below} == {True, False}


def _reject_decimal_commas(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield `rows`, but reject a numeric column with a decimal comma, which most programs would misread."""
    text_columns: set[int] = set()
    first_commas: dict[int, tuple[int, str]] = {}
    for line, row in rows:
        for column, cell in enumerate(map(str.strip, row)):
            if column in text_columns:
                continue
            if _DECIMAL_COMMA.fullmatch(cell):
                first_commas.setdefault(column, (line, cell))
            elif parse_number(cell) is None and not (
                _GROUPED_NUMBER.fullmatch(cell) or cell.lower() in _MISSING_VALUES
            ):
                text_columns.add(column)
        yield line, row
    for column, (line, cell) in first_commas.items():
        if column not in text_columns:
            raise InputError(
                f"line {line}: {quote_value(cell)} may have a decimal comma; write numbers with a point, "
                "or keep them as they are with --each semicolons:FILE"
            )


def _validate_rows(
    rows: Iterable[Row], headings: list[str], *, padded: bool, header_name: str = "the header"
) -> Iterator[list[str]]:
    """Yield the cells of `rows`. Reject a row of the wrong width, or one that repeats the header."""
    width, header = len(headings), [heading.strip() for heading in headings]
    for line, row in rows:
        if len(row) != width:
            if len(row) < width or _get_used_width(row) > width:
                raise InputError(
                    f"line {line} has {len(row)} cell{'s' * (len(row) > 1)} but {header_name} has {width}; "
                    "fill or remove the row, and quote values that hold the delimiter"
                )
            row = row[:width]
        if padded:
            row = [cell.strip() for cell in row]
        if row == header:
            raise InputError(f"line {line} repeats {header_name}; remove it")
        yield row
