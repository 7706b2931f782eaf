"""Test that workbooks, other encodings, Illumina sheets and headerless files equal a clean CSV file."""

import pytest

from farm.errors import InputError
from tests.support.workbooks import write_workbook
from tests.unit.test_tables import read_rows, write_file

CELLS = [["Sample_ID", "Lane", "dose"], ["007", 1, 0.3], ["Zürich €", 2, 1e-4]]
CSV = "Sample_ID,Lane,dose\r\n007,1,0.3\r\nZürich €,2,0.0001\r\n"
BODY = CSV.partition("\n")[2]
EXPECTED_ROWS = [
    {"Sample_ID": "007", "Lane": "1", "dose": "0.3"},
    {"Sample_ID": "Zürich €", "Lane": "2", "dose": "0.0001"},
]
ILLUMINA_1 = f"[Header],,\r\nIEMFileVersion,4,\r\n,,\r\n[Reads],,\r\n151,,\r\n,,\r\n[Data],,\r\n{CSV}"
ILLUMINA_2 = (
    f"[Header]\nFileFormatVersion,2\n\n[BCLConvert_Data]\n{CSV}\n[Cloud_Data]\nSample_ID,Kit\n007,x\n"
)


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.txt"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("text", "options"),
    [(CSV, {}), (ILLUMINA_1, {}), (ILLUMINA_2, {}), (BODY, {"columns": "Sample_ID,Lane,dose"})],
    ids=["plain", "illumina1", "illumina2", "headerless"],
)
def test_text_forms_give_same_rows(name, delimiter, text, options):
    text = text.replace(",", delimiter)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read_rows(each=write_file(name, text.encode(encoding)), **options) == EXPECTED_ROWS
    for encoding in ("cp1252", "utf-8-sig"):  # A byte-order mark takes precedence over the option.
        path = write_file(name, text.encode(encoding))
        assert read_rows(each=path, encoding="windows-1252", **options) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("worksheets", "options"),
    [
        ({"a": CELLS}, {}),
        ({"empty": [], "a": [["Run 12"], [], *CELLS, []]}, {}),
        ({"a": [[], [], *([None, *row] for row in CELLS)]}, {}),
        ({"notes": [["text"]], "a": CELLS}, {"sheet": "a"}),
        ({"a": CELLS[1:]}, {"columns": CELLS[0]}),
        ({"a": [["[Header]"], ["Date", "today"], ["[Data]"], *CELLS]}, {}),
    ],
)
def test_workbook_forms_give_same_rows(worksheets, options):
    assert read_rows(each=write_workbook("sheet.xlsx", **worksheets), **options) == EXPECTED_ROWS


def test_workbook_cells_are_formatted_as_displayed():
    path = write_workbook("s.xlsx", a=[list("abcde"), [0.1 + 0.2, 12345678901234, True, None, 'x,"y"\nz']])
    assert list(read_rows(each=path)[0].values()) == ["0.3", "12345678901234", "TRUE", "", 'x,"y"\nz']


@pytest.mark.parametrize(
    ("worksheets", "options", "message"),
    [
        ({"a": CELLS, "b": CELLS}, {}, r"several worksheets have data \(a, b\); select one with --sheet"),
        ({"a": CELLS}, {"sheet": "b"}, "unknown worksheet 'b'"),
        ({"a": []}, {}, "the workbook is empty"),
        ({"a": [[], *CELLS, ["x", 1, "#N/A"]]}, {}, "row 5 contains the error #N/A"),
        ({"a": CELLS[1:]}, {"columns": "a,b"}, "line 1 has 3 cells but --columns has 2"),
        ({"a": CELLS}, {"columns": CELLS[0]}, "line 1 repeats --columns"),
        ({"a": CELLS}, {"encoding": "base64"}, "is not a text encoding"),
    ],
)
def test_workbook_error_names_cause(worksheets, options, message):
    with pytest.raises(InputError, match=message):
        read_rows(each=write_workbook("s.xlsx", **worksheets), **options)


def test_merged_cell_applies_to_each_of_its_rows():
    rows = [[], [None, "sample", "lane"], [None, "a", 1], [None, None, 2], [None, None, 3]]
    path = write_workbook("s.xlsx", merged_range="B3:B4", a=rows)
    assert [row["sample"] for row in read_rows(each=path)] == ["a", "a", ""]


def test_text_column_may_contain_decimal_comma():
    rows = read_rows(each=write_file("s.csv", "sample;wells\na;1,5\nb;all\n"))
    assert [row["wells"] for row in rows] == ["1,5", "all"]


def test_single_column_name_applies_to_plain_lines():
    assert read_rows(each=write_file("ids", "a,b\nc,d\n"), columns="id") == [{"id": "a,b"}, {"id": "c,d"}]
