"""Test parsing and formatting of sizes, durations, times, host ranges and selectors."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from farm.errors import InputError
from farm.model.hosts import expand_hosts
from farm.model.selectors import parse_selector, parse_where
from farm.model.units import format_duration, format_size, parse_duration, parse_size, parse_time


@pytest.mark.parametrize(
    ("convert", "value", "expected"),
    [
        (parse_size, "4G", 4 * 2**30),
        (parse_size, "1.5 GiB", 3 * 2**29),
        (parse_size, "512mb", 2**29),
        (parse_duration, "1h30m", 5400),
        (parse_duration, "1:30:00", 5400),
        (parse_duration, "2-00:00:01", 172_801),
        (parse_duration, "250ms", 0.25),
        (parse_duration, timedelta(minutes=1), 60),
        (parse_time, "2030-01-01T01:00:00+01:00", 1_893_456_000),
        (parse_time, datetime(2030, 1, 1, tzinfo=UTC), 1_893_456_000),
        (format_size, 3 * 2**29, "1.5G"),
        (format_size, 2**20 - 1, "1M"),
        (format_size, 0, "0B"),
        (format_duration, 0.25, "250ms"),
        (format_duration, 59.99, "1m"),
        (format_duration, 5430, "1h30m"),
        (expand_hosts, "n[08-10,3],gpu1 n3", ["n08", "n09", "n10", "n3", "gpu1"]),
        (expand_hosts, ["r[1-2]n[1-2]"], ["r1n1", "r1n2", "r2n1", "r2n2"]),
        (parse_where, ["lr=1", "lr=2", "Sample ID=a=b"], {"lr": ["1", "2"], "Sample_ID": ["a=b"]}),
        (parse_where, {"lr": 0.1, "seed": [1, 2]}, {"lr": ["0.1"], "seed": ["1", "2"]}),
    ],
)
def test_conversion_returns_expected_value(convert, value, expected):
    assert convert(value) == expected


@pytest.mark.parametrize(
    ("parse", "values"),
    [
        (parse_size, ["4", "", "-1G", "4X", "1,5G", "9999P", True, 1.5]),
        (parse_duration, ["90", "1:30", "", "1x", "-1s", "1h 5", float("nan"), 10**400, True]),
        (parse_time, ["tomorrow", "25:00", "2030-13-01", "+2", 5]),
        (expand_hosts, ["", "n[3-1]", "n[1-", "n[a]", "a/b", "n[1-999999999999]", "[1-999][1-999][1-999]"]),
        (parse_selector, ["", "12.5-1", "12.1-9:0", "last.1,", True]),
        (parse_where, ["lr", "=1"]),
    ],
)
def test_invalid_notation_is_rejected(parse, values):
    for value in values:
        with pytest.raises(InputError):
            parse(value)


def test_relative_times_are_in_future():
    before = time.time()
    assert before + 7200 <= parse_time("+2h") <= time.time() + 7200
    timestamp = parse_time("9:05")
    assert before < timestamp <= time.time() + 25 * 3600
    assert time.localtime(timestamp)[3:5] == (9, 5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (12, {"job": 12}),
        ("12-15", {"jobs": range(12, 16)}),
        ("12.1-9:2", {"job": 12, "indices": "1-9:2"}),
        ("12:align", {"job": 12, "step": "align"}),
        ("12:a.b.5,7", {"job": 12, "step": "a.b", "indices": "5,7"}),
        ("last.0", {"last": True, "indices": "0"}),
        ("a.sh", {"name": "a.sh"}),
        ("a.sh.3", {"name": "a.sh", "indices": "3"}),
        ("v1.2-1", {"name": "v1.2-1"}),
        ("2030-01-31", {"name": "2030-01-31"}),
        ("temp-*:call", {"name": "temp-*", "pattern": True, "step": "call"}),
    ],
)
def test_selector_is_parsed_into_fields(text, expected):
    selector = parse_selector(text)
    parts = {name: getattr(selector, name) for name in ("job", "jobs", "name", "pattern", "last", "step")}
    parts["indices"] = selector.indices and str(selector.indices)
    assert {name: part for name, part in parts.items() if part} == expected
    assert selector.text == str(text)


def test_patterns_match_whole_names():
    assert [name for name in ("t-1", "T-1", "at-1") if parse_selector("t-*").matches_name(name)] == ["t-1"]
    assert not parse_selector("t").matches_name("t-1")
