"""Tables, JSON Lines and CSV."""

import csv
import io
import json
import os
import subprocess
from itertools import count, islice

import pytest

from farm.cli.listing import Column, format_csv_lines, format_json_lines, format_table_lines
from tests.support.cluster import FARM


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r=1", "-inf")),
        *((text, text) for text in ("-1", "+2.5", "-1e-4", "007", "a=b", 'a,"b"', "a\r=1", "a\nb")),
        (-1, "-1"),
        (None, ""),
        ({"x": "=1"}, '{"x": "=1"}'),
    ],
)
def test_a_csv_cell_is_never_a_formula(value, cell):
    text = "\n".join(format_csv_lines(["=a", "b"], [[value, 0]]))
    assert list(csv.reader(io.StringIO(text, newline=""))) == [["'=a", "b"], [cell, "0"]]


def test_table_aligns_wide_characters_and_escapes_controls():
    columns = [Column("NAME", lambda row: row[0]), Column("N", lambda row: row[1], right=True)]
    rows = [("漢字", "1"), ("\x1b[2J", "22"), ("a\nb", ""), ("\u202e", "3")]
    assert list(format_table_lines(columns, rows)) == [
        "NAME      N",
        "漢字      1",
        r"\x1b[2J  22",
        r"a\nb      -",
        r"\u202e    3",
    ]


def test_a_listing_is_utf8_in_any_locale(cluster):
    job = cluster.client.submit(["true"], grid={"town": ["Łódź"]})
    env = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = cluster.run_cli("results", job.id, "--csv", "--columns", "town", env=env, encoding="utf-8")
    assert done.stdout == "town\nŁódź\n"


def test_every_output_format_streams():
    assert next(format_json_lines(["n"], zip(count()))) == '{"n": 0}'
    assert list(islice(format_csv_lines(["n"], zip(count())), 2)) == ["n", "0"]
    assert list(islice(format_table_lines([Column("N", str)], count()), 2)) == ["N", "0"]


def test_csv_and_json_have_the_same_fields(cluster):
    cluster.client.submit(["true"], grid={"x": ["-1"]})
    [task] = map(json.loads, cluster.run_cli("tasks", "1", "--json").stdout.splitlines())
    [row] = csv.DictReader(cluster.run_cli("tasks", "1", "--csv").stdout.splitlines())
    assert (
        " ".join(task)
        == " ".join(row)
        == (
            "job step index params state reason exit_code signal node attempt "
            "submitted_at started_at ended_at cpu_seconds max_rss_bytes live_result"
        )
    )
    assert task["params"] == json.loads(row["params"]) == {"x": "-1"}
    assert (task["cpu_seconds"], row["cpu_seconds"]) == (None, "")


def test_a_closed_pipe_ends_a_huge_listing_quietly(cluster):
    cluster.client.submit(["true"], array="1-1000000")
    with subprocess.Popen([FARM, "tasks", "1"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"TASK")
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
