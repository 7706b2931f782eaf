"""Parses what a task wrote to FARM_RESULT into the cells of a table row."""

import json
import re
from collections.abc import Container
from typing import Any

from farm.model.limits import RESULT_BYTES, RESULT_DEPTH
from farm.model.sweep.parameters import NUMBER
from farm.model.units import format_size
from farm.model.values import quote_value

type Row = dict[str, Any]

IDENTITY_COLUMNS = ("job", "step", "index")
OUTCOME_COLUMNS = ("state", "reason", "seconds", "max_rss_bytes")
ERROR_COLUMN = "result_error"
CODE_COLUMNS = ("code.digest", "code.commit")
CPU_COLUMN = "usage.cpu_seconds"
"""Tasks often write a result named `cpu_seconds`, which must keep its column."""
BUILT_IN_COLUMNS = frozenset((*IDENTITY_COLUMNS, *OUTCOME_COLUMNS, *CODE_COLUMNS, CPU_COLUMN, ERROR_COLUMN))
_MAX_FLATTENED_DEPTH = 20
_MAX_PREFIX_LENGTH = 500
_NUMBER = re.compile(NUMBER)


def _flatten_values(values: Row, prefix: str, cells: Row, reserved: Container[str], depth: int) -> None:
    for key, value in values.items():
        name = prefix + key
        if type(value) is dict and value and depth and len(name) <= _MAX_PREFIX_LENGTH:
            _flatten_values(value, name + ".", cells, reserved, depth - 1)
            continue
        while name in reserved or name in cells:
            name = "result." + name
        cells[name] = value


def _exceeds_depth(value: object, max_depth: int) -> bool:
    """Return True if `value` has more than `max_depth` levels of dicts and lists."""
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return max_depth == 0 or any(_exceeds_depth(child, max_depth - 1) for child in children)


def parse_result(raw: bytes | None, reserved: frozenset[str] = frozenset()) -> Row:
    """Return a result's cells, or an error cell. A name in `reserved` becomes `result.NAME`."""
    if not raw:
        return {}
    if len(raw) > RESULT_BYTES:
        return {ERROR_COLUMN: f"the result is over {format_size(RESULT_BYTES)}; put large data in a file"}
    try:
        values = json.loads(raw)
    except (ValueError, RecursionError) as error:
        return {ERROR_COLUMN: f"not JSON ({error}): {quote_value(raw.decode(errors='replace'))}"}
    if not isinstance(values, dict):
        return {ERROR_COLUMN: f"not a JSON object: {quote_value(raw.decode(errors='replace').strip())}"}
    if raw.count(b"{") + raw.count(b"[") > RESULT_DEPTH and _exceeds_depth(values, RESULT_DEPTH):
        return {ERROR_COLUMN: f"the result is nested over {RESULT_DEPTH} levels deep"}
    if reserved.isdisjoint(values) and dict not in map(type, values.values()):
        return values
    cells: Row = {}
    _flatten_values(values, "", cells, reserved, _MAX_FLATTENED_DEPTH)
    return cells


def parse_number(value: object) -> float | None:
    """Return a cell as a number, or None for NaN and other values. Text is parsed, as parameters are text.

    Integers stay exact, since a float cannot distinguish adjacent 64-bit seeds.
    """
    if isinstance(value, str):
        if not _NUMBER.fullmatch(value):
            return None
        try:
            return int(value) if value.lstrip("+-").isdigit() else float(value)
        except ValueError:  # More digits than `int` converts.
            return float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if value == value else None


class CodeVersions:
    """The versions of the code in a table. Only the tasks of steps with the same name are compared."""

    def __init__(self) -> None:
        self._versions: set[tuple[str, str | None, str | None]] = set()

    def record(self, row: Row) -> Row:
        """Add the version of `row`, and return the row."""
        self._versions.add((row["step"], row.get("code.digest"), row.get("code.commit")))
        return row

    def list_varying_columns(self) -> list[str]:
        """Return those of CODE_COLUMNS that have several values within a step."""
        columns = []
        for index, column in enumerate(CODE_COLUMNS, 1):
            pairs = {(version[0], version[index]) for version in self._versions if version[index]}
            if len(pairs) > len({step for step, _ in pairs}):
                columns.append(column)
        return columns
