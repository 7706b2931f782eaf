"""Read the rows of `--each` and the values of `--grid NAME=@FILE` from files, standard input or Python."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from farm.errors import InputError
from farm.model import limits
from farm.model.sweep import illumina, sheets
from farm.model.sweep.axes import TableAxis
from farm.model.units import format_size
from farm.model.values import parse_path, parse_text, prefix_errors, quote_value
lazy from farm.model.sweep.workbooks import iter_csv_records

_DELIMITERS = {"csv": ",", "tsv": "\t", "semicolons": ";"}
_FORMATS = (*_DELIMITERS, "jsonl", "lines")
_FORMATS_BY_EXTENSION = {
    ".csv": "sheet",
    ".tsv": "sheet",
    ".tab": "sheet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
_WORKBOOK_EXTENSIONS = (".xlsx", ".xls", ".xlsm", ".xlsb", ".ods")
_ENCODING_HINT = (
    "name its encoding, as in --encoding windows-1252 for a CSV file from Excel, or save it as UTF-8"
)


class TableFile:
    """The argument of `--each`. It is read when its options are known, and only once for all steps."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._tables: dict[object, TableAxis] = {}

    def read_table(
        self, columns: tuple[str, ...] | None, encoding: str | None, sheet: str | None
    ) -> TableAxis:
        """Return the table under the options `--columns`, `--encoding` and `--sheet`."""
        key = columns, encoding, sheet
        if key not in self._tables:
            self._tables[key] = _read_table(self._source, *key)
        return self._tables[key]


def parse_each(value: Any) -> Sequence[TableAxis | TableFile]:
    """Return a TableFile for each path in `value`, or a single table for mappings or a pandas DataFrame."""
    if hasattr(value, "columns") and hasattr(value, "notna"):
        value = value.astype(object).where(value.notna(), None).to_dict("records")
    if isinstance(value, Mapping):
        raise InputError("a mapping is one row; give a list of them, or use grid for lists of values")
    items = iter([value] if isinstance(value, str | bytes) or not isinstance(value, Iterable) else value)
    first = next(items, None)
    if first is None:
        raise InputError("there are no rows, so there would be no tasks; give at least one")
    if isinstance(first, Mapping):
        return [_build_record_table((f"row {n}", row) for n, row in enumerate(chain([first], items), 1))]
    return [TableFile(parse_path(path)) for path in chain([first], items)]


def _read_table(
    source: str, columns: Sequence[str] | None, encoding: str | None, sheet: str | None
) -> TableAxis:
    """Read `PATH` or `-`, with an optional format prefix, as in `tsv:-`."""
    format_name, colon, path = source.partition(":")
    if not colon or format_name not in _FORMATS:
        format_name, path = _FORMATS_BY_EXTENSION.get(os.path.splitext(source)[1].lower(), ""), source
    with _open_lines(os.path.expanduser(path), encoding, sheet) as lines:
        sample = list(islice(lines, sheets.SAMPLE_LINES))
        if format_name not in ("lines", "jsonl") and illumina.is_illumina_sheet(sample):
            lines = illumina.iter_data_lines(chain(sample, lines))
            format_name, sample = format_name or "sheet", _take_sample(lines)
        if _is_workbook(path):
            format_name, delimiter = format_name or "sheet", ","
        else:
            delimiter = _DELIMITERS.get(format_name) or sheets.find_delimiter(sample) or ""
        if columns and not format_name:
            format_name = "sheet" if len(columns) > 1 else "lines"
        format_name, lines = format_name or _detect_format(sample, delimiter), chain(sample, lines)
        if columns and (format_name == "jsonl" or (format_name == "lines" and len(columns) > 1)):
            raise InputError(f"the format {format_name} has no columns to name; omit --columns")
        if format_name == "lines":
            return _build_line_table(columns[0] if columns else "line", lines, path)
        lines, detected = _reject_undecodable(lines, encoding), format_name == "sheet"
        if format_name == "jsonl":
            return _build_record_table(_iter_json_objects(lines))
        default_delimiter = "\t" if path.lower().endswith((".tsv", ".tab")) else ","
        delimiter = delimiter or default_delimiter
        if columns:
            rows = sheets.read_headerless_sheet(lines, delimiter, columns, detected=detected)
            return _build_table(list(columns), rows, path)
        names, rows = sheets.read_sheet(
            lines, delimiter, detected=detected, default_delimiter=default_delimiter
        )
        return _build_table(names, rows, path)


def _take_sample(lines: Iterator[str]) -> list[str]:
    """Consume and return the leading blank lines, and the first SAMPLE_LINES after them."""
    sample = []
    for line in lines:
        sample.append(line)
        if line.strip():
            break
    return [*sample, *islice(lines, sheets.SAMPLE_LINES)]


def read_values(name: str, path: str) -> TableAxis:
    """Read one value of the parameter `name` from each non-blank line of `path`."""
    if _is_workbook(path):
        raise InputError(f"{path} is a workbook; read it with --each")
    with _open_lines(path) as lines:
        return _build_line_table(name, lines, path)


def _is_workbook(path: str) -> bool:
    return path.lower().endswith(_WORKBOOK_EXTENSIONS)


@contextmanager
def _open_lines(path: str, encoding: str | None = None, sheet: str | None = None) -> Iterator[Iterator[str]]:
    """Yield an iterator over the lines of `path`, with their endings. Input errors get the file's name."""
    with prefix_errors(_describe_source(path)):
        if path.lower().endswith(".numbers"):
            raise InputError("a Numbers workbook cannot be read; export it as .xlsx or CSV")
        try:
            with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
                if os.fstat(file.fileno()).st_size > limits.TABLE_BYTES:
                    raise _make_size_error()
                if _is_workbook(path):
                    yield _check_line_limits(
                        iter_csv_records(file, sheet, is_ods=path.lower().endswith(".ods"))
                    )
                    return
                # This function reads the byte-order mark of any text, and returns "utf-8" if there is none.
                marked_encoding = json.detect_encoding(file.peek(4)[:4])
                encoding = encoding if encoding and marked_encoding == "utf-8" else marked_encoding
                with io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="") as text:
                    yield _check_line_limits(iter(lambda: text.readline(limits.ROW_BYTES + 1), ""))
        except UnicodeError:
            raise InputError(f"the file is not {encoding} text; {_ENCODING_HINT}") from None
        except OSError as error:
            raise InputError(f"{error.strerror}; give a file that you can read") from None


def _make_size_error() -> InputError:
    return InputError(f"the file is over {format_size(limits.TABLE_BYTES)}; split it over several jobs")


def _check_line_limits(lines: Iterable[str]) -> Iterator[str]:
    total = 0
    for number, line in enumerate(lines, 1):
        total += len(line)
        if "\0" in line:
            raise InputError(
                f"line {number} contains NUL bytes; give a text file, or a workbook with its extension"
            )
        if len(line) > limits.ROW_BYTES:
            raise InputError(f"line {number} is over {format_size(limits.ROW_BYTES)}; give one row per line")
        if total > limits.TABLE_BYTES:
            raise _make_size_error()
        yield line


def _reject_undecodable(lines: Iterable[str], encoding: str | None) -> Iterator[str]:
    """Yield `lines`, and reject undecodable bytes. Only the `lines` format allows them, for file names."""
    for number, line in enumerate(lines, 1):
        try:
            line.encode()
        except UnicodeEncodeError:
            raise InputError(f"line {number} is not {encoding or 'UTF-8'} text; {_ENCODING_HINT}") from None
        yield line


def _detect_format(sample: list[str], delimiter: str | None) -> str:
    start = "".join("".join(sample).split())[:3]
    if start.startswith(('{"', '[{"')):
        return "jsonl"
    return "sheet" if delimiter and sheets.has_header(sample, delimiter) else "lines"


def _build_line_table(name: str, lines: Iterable[str], path: str) -> TableAxis:
    return _build_table([name], ([line.rstrip("\r\n")] for line in lines if line.strip()), path)


def _build_table(names: list[str], rows: Iterable[list[str]], path: str) -> TableAxis:
    """Build a table, with warnings for surrounding whitespace and a leading `#`.

    Both are kept, since a file name may contain them, but they are usually a mistake.
    """
    warnings: dict[str, str] = {}

    def inspect_rows() -> Iterator[list[str]]:
        for number, row in enumerate(rows, 1):
            if " " not in warnings and list(map(str.strip, row)) != row:
                value = quote_value(next(cell for cell in row if cell != cell.strip()))
                warnings[" "] = f"row {number} has blanks around {value}, and tasks will get them"
            if "#" not in warnings and row[0].startswith("#"):
                warnings["#"] = (
                    f"row {number} starts with {quote_value(row[0])}, which is not a comment and becomes a "
                    "task"
                )
            yield row

    table = TableAxis.from_rows(names, inspect_rows())
    table.warnings = [f"{_describe_source(path)}: {warning}" for warning in warnings.values()]
    return table


def _describe_source(path: str) -> str:
    return "standard input" if path == "-" else path


class _Number(str):
    """A JSON number in its original notation."""


def _iter_json_objects(lines: Iterable[str]) -> Iterator[tuple[str, object]]:
    decoder = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=_Number)
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith("["):
            raise InputError(
                f"line {number} starts a JSON array; give one object per line, as jq -c '.[]' does"
            )
        if line.strip():
            try:
                yield f"line {number}", decoder.decode(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply")
                raise InputError(f"line {number} is not JSON ({cause}); give one object per line") from None


def _build_record_table(records: Iterator[tuple[str, object]]) -> TableAxis:
    first = next(records, None)
    if first is None:
        raise InputError("the file is empty; give at least one row")
    keys = list(first[1]) if isinstance(first[1], Mapping) else []
    expected = set(keys)

    def iter_rows() -> Iterator[list[str]]:
        for location, record in chain([first], records):
            if not isinstance(record, Mapping) or not record:
                raise InputError(
                    f'{location} is not an object with values; write each row like {{"sample": "a"}}'
                )
            if record.keys() != expected:
                differing_key = min(map(str, expected.symmetric_difference(record)))
                raise InputError(
                    f"{location} and {first[0]} differ in the key {quote_value(differing_key)}; "
                    "give all the same keys"
                )
            try:
                yield [_format_cell(record[key]) for key in keys]
            except (InputError, RecursionError) as error:
                raise InputError(f"{location}: {error}") from None

    return TableAxis.from_rows(sheets.normalize_headings([parse_text(key) for key in keys]), iter_rows())


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return _format_json(value) if isinstance(value, dict | list | tuple) else parse_text(value)


def _format_json(value: object) -> str:
    """Serialize a nested `value` as JSON, keeping the original notation of numbers."""
    if isinstance(value, dict):
        return (
            "{"
            + ",".join(f"{_format_json(str(key))}:{_format_json(item)}" for key, item in value.items())
            + "}"
        )
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_format_json, value)) + "]"
    return parse_text(
        value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False, default=str)
    )
