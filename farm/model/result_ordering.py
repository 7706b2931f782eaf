"""Compiles the `sort` and `filter` arguments of `Selection.results`."""

import json
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from farm.errors import InputError
from farm.model.result_values import Row, parse_number
from farm.model.values import quote_value

_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*(<=|>=|!=|==|=|<|>)(?![<>=])\s*(.*?)\s*", re.DOTALL)
_COMPOUND_CONDITION = re.compile(r"(\s(and|or)\s|[&|])[^<>=]*[<>=]", re.IGNORECASE)
_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)
_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
}


def _format_cell(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


class _DescendingText(str):
    def __lt__(self, other: str) -> bool:
        return str.__gt__(self, other)


def compile_sort_key(
    columns: Sequence[tuple[str, bool]], succeeded_first: bool
) -> Callable[[Row], list[Any]]:
    """Compile a sort key from pairs of a column name and whether it is descending.

    In either direction, numbers precede text, and missing values and NaN come last.
    """

    def get_sort_key(row: Row) -> list[Any]:
        parts: list[Any] = [succeeded_first and row["state"] != "succeeded"]
        for name, descending in columns:
            value = row.get(name)
            if (number := parse_number(value)) is not None:
                parts += 0, -number if descending else number
            elif value is None or value != value:
                parts += 2, 0
            else:
                parts += 1, _DescendingText(_format_cell(value)) if descending else _format_cell(value)
        return parts

    return get_sort_key


def compile_condition(text: str) -> tuple[str, Callable[[Any], bool]]:
    """Compile a comparison such as `loss<0.5` into its column name and a predicate on cells."""
    match = _CONDITION.fullmatch(text)
    if match is None:
        raise InputError(
            f"--filter {quote_value(text)} is no comparison; write it like 'loss<0.5', in quotes"
        )
    name, compare, operand = match[1], _OPERATORS[match[2]], match[3]
    if _COMPOUND_CONDITION.search(operand):
        raise InputError(f"--filter {quote_value(text)} is several tests; give each its own --filter")
    bound = float(operand) if _INFINITY.fullmatch(operand) else parse_number(operand)

    def accepts_value(value: object) -> bool:
        if value is None:
            return False
        number = parse_number(value)
        if bound is not None and number is not None:
            return bool(compare(number, bound))
        if compare in (operator.eq, operator.ne):
            return bool(compare(_format_cell(value), operand.lower() if isinstance(value, bool) else operand))
        if number is not None:
            raise InputError(
                f"--filter {quote_value(text)}: {name} holds numbers, and {quote_value(operand)} is none; "
                "write a plain number, such as 0.5 or 2e9"
            )
        return bound is None and value == value and bool(compare(_format_cell(value), operand))

    return name, accepts_value
