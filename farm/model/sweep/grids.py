"""Parse the values of `--grid` and `--glob`: lists, linear and logarithmic ranges, files and patterns."""

import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal, localcontext
from itertools import pairwise

from farm.errors import InputError
from farm.model import limits
from farm.model.sweep.axes import Axis, NumberAxis, TableAxis
from farm.model.sweep.parameters import NUMBER, check_parameter, parse_number
from farm.model.values import parse_nonblank, parse_pairs, parse_path, parse_text, prefix_errors, quote_value
lazy from farm.model.sweep.tables import read_values

_RANGE = re.compile(rf"({NUMBER})\.\.({NUMBER})(?::(.*))?")
_LOG_DIGITS = 6
_DELIMITER = re.compile(r"""[][(){},]|(?<=[][({,:= ])("(?:[^"\\]|\\.)*+"|'[^']*+')(?=[])},: ])""")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]?,0[0-9]{2}(\.[0-9]+)?|[+-]?[1-9][0-9]{2},000")
_COMMA_HINT = "give values that contain commas in a file, as NAME=@FILE, or as a list in a job file"


def parse_grid(value: object) -> list[Axis]:
    """Return one axis for each `NAME=VALUES` in `value`."""
    axes = []
    for text, values in parse_pairs(value, "lr=0.1,0.01"):
        name = check_parameter(text)
        with prefix_errors(name):
            axes.append(_parse_axis(name, values))
    return axes


def parse_glob(value: object) -> list[tuple[str, str]]:
    """Return (name, pattern) pairs. `expand_globs` matches them once the working directory is known."""
    pairs = parse_pairs(value, "f='in/*.fq'")
    return [(check_parameter(name), parse_path(pattern)) for name, pattern in pairs]


def _parse_axis(name: str, values: object) -> Axis:
    if isinstance(values, range) and values:
        return NumberAxis(name, values.start, values.step, (values[-1] - values.start) // values.step + 1)
    if isinstance(values, Mapping):
        raise InputError("a mapping is not a list of values; for values that belong together use --each")
    if isinstance(values, set | frozenset):
        return TableAxis.from_rows([name], zip(sorted(map(parse_text, values))))
    if isinstance(values, Iterable) and not isinstance(values, str | bytes):
        return TableAxis.from_rows([name], zip(map(parse_text, values)))
    if not isinstance(values, str):
        return TableAxis.from_rows([name], [[parse_text(values)]])
    if parse_nonblank(values).startswith("@"):
        return read_values(name, parse_path(values[1:]))
    if values.endswith(","):
        raise InputError(f"{quote_value(values)} ends with a comma; remove it, or put an empty value first")
    parts = [_parse_list_item(name, text) for text in _split_values(values)]
    if len(parts) == 1 and isinstance(parts[0], NumberAxis):
        return parts[0]
    if sum(part.count for part in parts if isinstance(part, NumberAxis)) > limits.TABLE_ROWS:
        raise InputError(f"the list has more than {limits.TABLE_ROWS:,} values; give one range alone")
    columns = (part.iter_column(name) if isinstance(part, NumberAxis) else part for part in parts)
    table = TableAxis.from_rows([name], ([value] for column in columns for value in column))
    if padded := [part[0] for part in parts if isinstance(part, list) and part[0] != part[0].strip()]:
        table.warnings.append(
            f"--grid {name} has blanks around {quote_value(padded[0])}, and tasks will get them"
        )
    return table


def _split_values(text: str) -> list[str]:
    """Split `text` at the commas outside brackets. Reject it if such a comma may be part of a value."""
    if "," not in text:
        return [text]
    values, depth, start = [], 0, 0
    for match in _DELIMITER.finditer(text):
        token = match[0]
        depth += (token in "[({") - (token in "])}")
        if depth < 0:
            break
        if token == "," and not depth:
            values.append(text[start : match.start()])
            start = match.end()
        elif "," in token and not depth:
            raise InputError(f"the comma in {quote_value(token)} is quoted; {_COMMA_HINT}")
    if depth:
        raise InputError(f"the brackets in {quote_value(text)} are unbalanced; {_COMMA_HINT}")
    values.append(text[start:])
    for value, following in pairwise(values):
        pair = quote_value(f"{value},{following}")
        if _THOUSANDS.fullmatch(f"{value},{following}"):
            raise InputError(f"the comma in {pair} may separate thousands; remove it, or use NAME=@FILE")
        if value.endswith("\\") or re.search(r"""(^|[= ])("[^])}"]*|'[^])}']*)\Z""", value):
            raise InputError(f"the comma in {pair} is quoted or escaped; {_COMMA_HINT}")
    return values


def _parse_list_item(name: str, text: str) -> NumberAxis | list[str]:
    match = _RANGE.fullmatch(text.strip())
    if match is None:
        return [text]
    first, last, step = match.groups()
    with localcontext(prec=2500), prefix_errors(text):
        if step is not None and step.startswith(("x", "*", "log")):
            return [
                _format_number(number, first)
                for number in _iter_geometric(Decimal(first), Decimal(last), step)
            ]
        return _parse_linear_range(name, first, last, step)


def _parse_linear_range(name: str, first_text: str, last_text: str, step_text: str | None) -> NumberAxis:
    first, last = Decimal(first_text), Decimal(last_text)
    if step_text is None and (first % 1 or last % 1):
        raise InputError("a range of fractions needs a step; write it like 0.1..0.5:0.1")
    step = parse_number(step_text) if step_text is not None else Decimal(1)
    if not step:
        raise InputError(
            "the step is not a number other than 0; write it like 1..9:2, 1..64:x2 or 1..100:log5"
        )
    if step < 0 and first < last:
        raise InputError("the step leads away from the end; remove its minus sign")
    step = step.copy_sign(last - first)
    scale = max(_count_decimal_places(first), _count_decimal_places(step))
    digits = first_text.lstrip("+-").partition(".")[0]
    return NumberAxis(
        name,
        int(first.scaleb(scale)),
        int(step.scaleb(scale)),
        count=int((last - first) // step) + 1,
        scale=scale,
        places=0 if "e" in first_text.lower() else _count_decimal_places(first),
        width=len(digits) if digits.startswith("0") and digits.isdigit() else 0,
    )


def _count_decimal_places(number: Decimal) -> int:
    return max(0, -int(number.as_tuple().exponent))


def _iter_geometric(first: Decimal, last: Decimal, step: str) -> Iterator[Decimal]:
    if first <= 0 or last <= 0:
        raise InputError("a log-spaced range needs both ends above 0")
    if step.startswith("log"):
        yield from _iter_log_spaced(first, last, step.removeprefix("log"))
        return
    factor = parse_number(step[1:])
    if factor is None or factor <= 0 or factor == 1 or (first != last and (factor > 1) != (last > first)):
        raise InputError("the factor does not lead to the end; write it like 1..64:x2 or 1..0.01:x0.1")
    with localcontext(prec=28):
        for power in range(limits.LOG_RANGE_POINTS + 1):
            number = first * factor**power
            if not min(first, last) <= number <= max(first, last):
                return
            yield number
    raise InputError(f"the range has more than {limits.LOG_RANGE_POINTS:,} points; use a larger factor")


def _iter_log_spaced(first: Decimal, last: Decimal, points: str) -> Iterator[Decimal]:
    if not re.fullmatch("[0-9]{1,9}", points) or not 2 <= int(points) <= limits.LOG_RANGE_POINTS:
        raise InputError(f"give from 2 to {limits.LOG_RANGE_POINTS:,} points, as in 1e-4..1e-1:log7")
    interval_count = int(points) - 1
    with localcontext(prec=28):
        ratio = (last / first) ** (Decimal(1) / interval_count)
        inner = [Decimal(f"{first * ratio**power:.{_LOG_DIGITS - 1}e}") for power in range(1, interval_count)]
    yield from (first, *inner, last)


def _format_number(number: Decimal, example: str) -> str:
    """Format `number` without trailing zeros, in scientific notation if `example` uses it."""
    return format(number.normalize(), "e" if "e" in example.lower() else "f").replace("e+", "e")
