"""Test reading tables and value lists in the formats that editors and spreadsheets produce."""

import csv
import io
import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from farm.errors import InputError
from farm.model import limits
from farm.model.job.spec import JobSpec

EXPECTED_ROWS = [{"sample": "007", "dose": "1e-4"}, {"sample": "Zürich, b", "dose": "0.50"}]


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, content):
    with open(name, "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return name


def read_rows(**source):
    sweep = JobSpec.single(["true"], **source).steps[0].sweep
    return [sweep.get_point(ordinal)[1] for ordinal in range(len(sweep))]


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.TSV", "sheet.txt"])
@pytest.mark.parametrize(
    "content",
    [
        'sample,dose\n007,1e-4\n"Zürich, b",0.50\n',
        '\ufeff"sample","dose"\r\n"007",1e-4\r\n"Zürich, b",0.50',
        'sample,dose\r007,1e-4\r"Zürich, b",0.50\r',
        "sample\tdose\n007\t1e-4\nZürich, b\t0.50\n",
        "sep=;\nsample;dose\n007;1e-4\nZürich, b;0.50\n",
        "Run 12;;\n;;\nsample;dose;\n007;1e-4;\n;;\n\nZürich, b;0.50;\n;;\n",
        '# exported today\n\n#sample,dose\n007,1e-4\n"Zürich, b",0.50\n',
        "sample    | dose\n007       | 1e-4\nZürich, b | 0.50\n",
        'sample, dose\n007, 1e-4\n"Zürich, b", 0.50\n',
        'dose, sample\n1e-4, "007"\n0.50, "Zürich, b"\n',
    ],
)
def test_export_variants_give_same_rows(name, content):
    assert read_rows(each=write_file(name, content)) == EXPECTED_ROWS


@pytest.mark.parametrize("top", ["", "sep=,\n", "# from the lab\n", "Plate 3, March\n\n", "Plate three\n\n"])
def test_single_column_table_skips_title(top):
    assert read_rows(each=write_file("s.csv", top + "sample\na\nb\nc\n")) == [{"sample": s} for s in "abc"]


@pytest.mark.parametrize(
    ("content", "first"),
    [
        (",sample\n0,a\n1,b\n", "0"),
        ('"","sample"\n"1","a"\n"2","b"\n', "1"),
        (",sample\nx,a\ny,b\n", "x"),
        ("Plate 3,\n,\n,sample\n\n0,a\n1,b\n", "0"),
    ],
)
def test_single_column_with_unnamed_index_is_read(content, first):
    found = read_rows(each=write_file("s.csv", content))
    assert (found[0], len(found)) == ({"column_1": first, "sample": "a"}, 2)


def test_title_above_last_column_is_not_header():
    assert read_rows(each=write_file("s.csv", ",Plate 3\n\nname,dose\na,1\n")) == [{"name": "a", "dose": "1"}]


def test_key_value_preamble_is_skipped():
    assert read_rows(each=write_file("s.csv", "Date,today\n\na,b,c\n1,2,3\n")) == [
        {"a": "1", "b": "2", "c": "3"}
    ]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows"])
def test_json_lines_keep_number_notation(name):
    content = '{"sample": "007", "dose": 1e-4}\n\n{"dose": 0.50, "sample": "Zürich, b"}\n'
    assert read_rows(each=write_file(name, content)) == EXPECTED_ROWS
    content = '{"a": true, "b": null, "c": [1.0, {"d": "x"}]}'
    assert read_rows(each=write_file(name, content)) == [{"a": "true", "b": "", "c": '[1.0,{"d":"x"}]'}]


def test_plain_lines_keep_commas_and_bytes():
    write_file("list.txt", b"\xef\xbb\xbfin/a,b.fq\r\n\r\nin/c,\xff.fq\r\n")
    assert read_rows(each="list.txt") == [{"line": "in/a,b.fq"}, {"line": "in/c,\udcff.fq"}]
    assert read_rows(grid="f=@list.txt") == [{"f": "in/a,b.fq"}, {"f": "in/c,\udcff.fq"}]


def test_surrounding_whitespace_is_kept_with_warning():
    spec = JobSpec.single(["true"], each=write_file("s.csv", "a,b\n1,2\n3,4 \n"))
    assert spec.steps[0].sweep.get_point(1)[1]["b"] == "4 "
    assert spec.warnings == ["s.csv: row 2 has blanks around '4 ', and tasks will get them"]


@pytest.mark.parametrize(
    ("source", "content", "warning"),
    [
        (
            {"each": "s"},
            "x,y\na,1\n#b,2\n",
            "s: row 2 starts with '#b', which is not a comment and becomes a task",
        ),
        (
            {"grid": "x=@s"},
            "# old\na\n",
            "s: row 1 starts with '# old', which is not a comment and becomes a task",
        ),
        ({"grid": "x=a, 1..2, b"}, "", "--grid x has blanks around ' b', and tasks will get them"),
    ],
)
def test_suspicious_values_get_warning(source, content, warning):
    write_file("s", content)
    assert JobSpec.single(["true"], **source).warnings == [warning]


def test_undefined_parameter_variable_gets_warning():
    write_file("commands.txt", "cd a; make\ncd b; make\n")
    line = 'eval "$FARM_PARAM_line"; echo ${FARM_PARAM_more:-}'
    assert JobSpec.single(shell=line, each="commands.txt").warnings == [
        "$FARM_PARAM_line will be empty, since the parameters are cd_a, make"
    ]
    assert JobSpec.single(shell=line, each="lines:commands.txt").warnings == []


def test_tab_delimiter_takes_precedence_over_comma():
    assert read_rows(each=write_file("s.tsv", "id\tx, y, z\na\t1,2,3\n")) == [{"id": "a", "x_y_z": "1,2,3"}]


def test_explicit_format_disables_heuristics():
    assert read_rows(each="semicolons:" + write_file("s", "a;b\nx;0,5\nTotal;1\n"))[0] == {
        "a": "x",
        "b": "0,5",
    }
    assert read_rows(each="lines:" + write_file("s.csv", "a,b\n")) == [{"line": "a,b"}]
    assert read_rows(each="csv:" + write_file("s.csv", "id\nsp|P1\n")) == [{"id": "sp|P1"}]
    assert read_rows(each="csv:" + write_file("s.csv", "in.fq\na.fq\n")) == [{"in_fq": "a.fq"}]


def test_placeholder_accepts_heading_or_normalized_name():
    write_file("s.csv", ",Sample ID,durée,2024,index\n0,a,b,c,d\n")
    step = JobSpec.single(
        ["{Sample ID}{Sample_ID}", "{durée}{duree}", "{_2024}{index_}"], each="s.csv"
    ).steps[0]
    assert step.sweep.names == ("column_1", "Sample_ID", "duree", "_2024", "index_")
    assert step.launch.compile_invocation(1, None)(*step.sweep.get_point(0)).argv == ["aa", "bb", "cd"]
    with pytest.raises(InputError, match="ambiguous"):
        JobSpec.single(["echo", "{index}"], each="s.csv")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.csv", "", "the file is empty"),
        ("s.csv", "a,b\n", "no values"),
        ("s.csv", "a,b\n1,2\n3\n4,5\n", "line 3 has 1 cell but the header has 2"),
        ("s.csv", "a,b\n1,2,3\n4,5,6\n", "line 2 has 3 cells"),
        ("s.csv", 'a,b\n1,2\n3,"4\n5,6\n', "line 3: .*close each quote"),
        ("s.csv", "a,b\n1,2\na,b\n", "line 3 repeats the header"),
        ("s.csv", '"sample"\n"1","a"\n"2","b"\n', "line 1 may be a title, or a header that lacks names"),
        ("s.csv", ",count\nx,NaN\ny,7\n", "line 1 may be a title"),
        ("s.csv", "sample,\na,0\nb,1\n", "line 1 may be a title"),
        ("s.csv", "a b,a-b\n1,2\n", "have the same name"),
        ("s.csv", "1,in/a.fq\n2,in/b.fq\n", "line 1 holds values"),
        ("s.tsv", "S1\tS1_R1.fq.gz\nS2\tS2_R1.fq.gz\n", "line 1 holds values"),
        ("s.csv", "id\nsp|P1|A\nsp|P2|B\n", "line 1 may be .* the header of one column .* csv:FILE"),
        ("s.tsv", "genes\nx,y\np,q\n", "line 1 may be .* the header of one column .* tsv:FILE"),
        ("s.csv", "a, b\n1, 2\na, b\n", "line 3 repeats the header"),
        ("s.csv", "a;b\nx;0,5\n", "line 2: '0,5' may have a decimal comma"),
        ("s.csv", "a,b\n,mg\nx,1\n", "line 2 looks like a row of units"),
        ("s.csv", "a,b\nx,1\ny,2\nTotal,3\n", "line 4 looks like a row of totals"),
        ("s.csv", "a,b\nZürich,1\n".encode("cp1252"), "line 2 is not UTF-8.*--encoding windows-1252"),
        ("s.csv", "a,b\n1,2\n".encode("utf-16")[:-1], "not utf-16 text"),
        ("s.csv", "a;b\nx;1 200\ny;NA\nz;1,5\n", "line 4: '1,5' may have a decimal comma"),
        ("s.csv", "[Header]\nDate,today\n[Reads]\n151\n", "no .Data. or .* only Header, Reads"),
        ("s.csv", "[Header]\n[Data]\na,b\n1,2\n3\n4,5\n", "line 5 has 1 cell"),
        ("s.csv", "a\n" + "x" * 70_000, "line 2 is over 64K"),
        ("s.xlsx", "PK", "workbook"),
        ("s.jsonl", '{"a": 1}\n{"a": }\n', "line 2 is not JSON"),
        ("s.jsonl", '{"a": 1}\n{"b": 1}\n', "line 2 and line 1 differ in the key 'a'"),
        ("s.jsonl", '{"a": "\\u0000"}', "line 1: .*NUL"),
        ("s.jsonl", "3\n", "line 1 is not an object"),
        ("s.json", '[\n {"a": 1}\n]', "JSON array"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_table_error_names_file_line_and_cause(name, content, message):
    with pytest.raises(InputError, match=f"^--each: {name}: .*{message}"):
        read_rows(each=write_file(name, content))


def test_error_names_missing_file():
    with pytest.raises(InputError, match=r"none\.csv: No such file"):
        read_rows(each="none.csv")


@pytest.mark.parametrize("source", ["each", "array"])
@pytest.mark.parametrize("nothing", [[], ()])
def test_empty_source_is_rejected(source, nothing):
    with pytest.raises(InputError, match=f"^--{source}: "):
        read_rows(**{source: nothing})


def test_unbounded_source_is_rejected(monkeypatch):
    monkeypatch.setattr(limits, "TABLE_ROWS", 100)
    with pytest.raises(InputError, match="more than 100 rows"):
        read_rows(each=iter(lambda: {"a": 1}, None))


def test_standard_input_is_read_once_for_all_steps():
    program = (
        "from farm import JobSpec\n"
        "spec = JobSpec.of_steps({'a': {'shell': 'x'}, 'b': {'shell': 'y'}}, each='-')\n"
        "print([step.sweep.get_point(1)[1] for step in spec.steps])"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], input="p,q\n1,2\n3,4\n", capture_output=True, text=True
    )
    assert done.stdout.strip() == str([{"p": "3", "q": "4"}] * 2), done.stderr


def test_glob_is_sorted_and_relative_to_working_directory():
    os.makedirs("run/in/deep")
    for name in ("b.fq", "deep/c.fq", "a\udcff.fq", ".hidden.fq"):
        write_file("run/in/" + name, "")
    assert [row["f"] for row in read_rows(glob="f=in/**/*.fq", cwd="run")] == [
        "in/a\udcff.fq",
        "in/b.fq",
        "in/deep/c.fq",
    ]


@settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
@given(st.lists(st.text("ab ,;\t|\"'\n\r\\é", max_size=6), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_csv_writer_output_round_trips(cells, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["id", "cell"], *enumerate(cells)])
    assert [row["cell"] for row in read_rows(each=write_file("s.csv", text.getvalue()))] == cells
