"""Write minimal .xlsx files. The benchmarks use this too, so it has type annotations."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.sax.saxutils import escape
from zipfile import ZIP_DEFLATED, ZipFile

_SCHEMAS = "http://schemas.openxmlformats.org"
_RELATIONSHIPS = f"{_SCHEMAS}/officeDocument/2006/relationships"


def _format_cell(value: object, reference: str) -> str:
    if value is None:
        return ""
    if isinstance(value, str) and value.startswith("#"):
        return f'<c r="{reference}" t="e"><v>{value}</v></c>'
    if isinstance(value, str):
        return f'<c r="{reference}" t="inlineStr"><is><t>{escape(value)}</t></is></c>'
    if isinstance(value, bool):
        return f'<c r="{reference}" t="b"><v>{value:d}</v></c>'
    return f'<c r="{reference}"><v>{value}</v></c>'


def _format_relationships(kind: str, targets: Iterable[str]) -> str:
    items = "".join(
        f'<Relationship Id="r{index}" Type="{_RELATIONSHIPS}/{kind}" Target="{target}"/>'
        for index, target in enumerate(targets, 1)
    )
    return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{items}</Relationships>'


def write_workbook(
    path: str | Path, merged_range: str | None = None, **worksheets: Iterable[Sequence[object]]
) -> str | Path:
    """Write `worksheets`, each a list of rows. None is an empty cell, and `#N/A` is an error value."""
    namespaces = f'xmlns="{_SCHEMAS}/spreadsheetml/2006/main" xmlns:r="{_RELATIONSHIPS}"'
    targets = [f"worksheets/sheet{index}.xml" for index in range(1, len(worksheets) + 1)]
    entries = "".join(
        f'<sheet name="{name}" sheetId="{index}" r:id="r{index}"/>'
        for index, name in enumerate(worksheets, 1)
    )
    merged_cells = f'<mergeCells><mergeCell ref="{merged_range}"/></mergeCells>' if merged_range else ""
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        archive.writestr("_rels/.rels", _format_relationships("officeDocument", ["xl/workbook.xml"]))
        archive.writestr("xl/workbook.xml", f"<workbook {namespaces}><sheets>{entries}</sheets></workbook>")
        archive.writestr("xl/_rels/workbook.xml.rels", _format_relationships("worksheet", targets))
        for target, rows in zip(targets, worksheets.values(), strict=True):
            data = "".join(
                f'<row r="{number}">'
                + "".join(
                    _format_cell(cell, f"{chr(65 + column)}{number}") for column, cell in enumerate(row)
                )
                + "</row>"
                for number, row in enumerate(rows, 1)
            )
            archive.writestr(
                f"xl/{target}",
                f"<worksheet {namespaces}><sheetData>{data}</sheetData>{merged_cells}</worksheet>",
            )
    return path
