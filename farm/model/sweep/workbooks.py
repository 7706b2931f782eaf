"""Convert a worksheet to CSV records, so that workbooks and text files share one parser."""

import csv
import io
from collections.abc import Iterable, Iterator
from datetime import date, time
from functools import partial
from typing import Any, BinaryIO

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from farm.errors import InputError
from farm.model.values import format_names, make_unknown_name_error


def iter_csv_records(file: BinaryIO, sheet_name: str | None, *, is_ods: bool) -> Iterator[str]:
    """Yield one CSV record for each row of the worksheet `sheet_name`, or of the only one that has data."""
    try:
        with CalamineWorkbook.from_filelike(file) as workbook:
            worksheet = _select_worksheet(workbook, sheet_name, is_ods=is_ods)
    except CalamineError as error:
        raise InputError(f"the workbook cannot be read ({error}); save it again as .xlsx or CSV") from None
    if worksheet.start is None:
        return
    merged_ranges = [] if is_ods else worksheet.merged_cell_ranges
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for row_number, row in enumerate(_fill_merged_cells(worksheet, merged_ranges), 1):
        writer.writerow([cell if isinstance(cell, str) else _format_cell(cell, row_number) for cell in row])
        yield buffer.getvalue()
        buffer.seek(0)
        buffer.truncate()


def _fill_merged_cells(
    worksheet: CalamineSheet, merged_ranges: Iterable[tuple[tuple[int, int], tuple[int, int]]]
) -> Iterator[list[object]]:
    """Yield the rows of `worksheet`. A cell that is merged across rows gives its value to each of them."""
    first_column = worksheet.start[1] if worksheet.start else 0
    spans: dict[int, list[tuple[int, int]]] = {}
    for (top, left), (bottom, _) in merged_ranges:
        if 0 <= left - first_column < worksheet.width:
            spans.setdefault(top, []).append((left - first_column, bottom))
    active: dict[int, tuple[int, object]] = {}
    """For each column, the last row and the value of its latest merged cell."""
    rows: Iterable[Any] = worksheet.iter_rows(preserve_errors=True)
    for index, cells in enumerate(rows):
        row: list[object] = list(cells)
        active.update((column, (bottom, row[column])) for column, bottom in spans.get(index, ()))
        for column, (bottom, value) in active.items():
            if index <= bottom:
                row[column] = value
        yield row


def _select_worksheet(workbook: CalamineWorkbook, sheet_name: str | None, *, is_ods: bool) -> CalamineSheet:
    load_worksheet = partial(workbook.get_sheet_by_name, load_merged_cells=not is_ods)
    if sheet_name is not None:
        if sheet_name not in workbook.sheet_names:
            raise make_unknown_name_error("worksheet", sheet_name, workbook.sheet_names)
        return load_worksheet(sheet_name)
    visible_worksheets = (
        load_worksheet(metadata.name)
        for metadata in workbook.sheets_metadata
        if metadata.visible == SheetVisibleEnum.Visible and metadata.typ == SheetTypeEnum.WorkSheet
    )
    worksheets = [worksheet for worksheet in visible_worksheets if worksheet.start is not None]
    if not worksheets:
        raise InputError("the workbook is empty; give a header and at least one row")
    if len(worksheets) > 1:
        names = format_names([worksheet.name for worksheet in worksheets])
        raise InputError(f"several worksheets have data ({names}); select one with --sheet NAME")
    return worksheets[0]


def _format_cell(cell: object, row_number: int) -> str:
    if isinstance(cell, CellError):
        raise InputError(f"row {row_number} contains the error {cell.value}; correct its formula")
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        # A workbook stores every number as a double, of which spreadsheets show 15 significant digits.
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else f"{cell:.15g}"
    return cell.isoformat() if isinstance(cell, date | time) else str(cell)
