"""Normalize parameter names, and compare parameter values."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from farm.errors import InputError
from farm.model import limits
from farm.model.values import quote_value

NUMBER = r"[+-]?(?:[0-9]{1,40}(?:\.[0-9]{1,40})?|\.[0-9]{1,40})(?:[eE][+-]?[0-9]{1,3})?"
BUILT_IN_NAMES = ("index", "job")
_NUMBER = re.compile(NUMBER)


def normalize_parameter_name(heading: str) -> str:
    """Convert a column heading to an identifier: `Sample ID` to `Sample_ID`, `durée (s)` to `duree_s`."""
    if heading.isascii() and heading.isidentifier():
        return heading
    letters = "".join(c for c in unicodedata.normalize("NFKD", heading) if not "\u0300" <= c <= "\u036f")
    name = "_".join(re.findall(r"\w+", unicodedata.normalize("NFC", letters)))
    return "_" + name if name[:1].isdigit() else name


def check_parameter(text: str) -> str:
    """Validate a parameter name that the user chose, and return its normalized form."""
    name = normalize_parameter_name(text)
    if not re.fullmatch(r"[^\W\d][\w -]*", text) or len(name) > limits.NAME_LENGTH:
        raise InputError(
            f"{quote_value(text)} cannot name a parameter; use letters, digits and '_', a letter first"
        )
    if name in BUILT_IN_NAMES:
        raise InputError(f"{{{name}}} is built in; give the parameter another name")
    return name


def parse_number(text: str) -> Decimal | None:
    """Return the exact value of `text`, or None if it is not a number."""
    return Decimal(text) if _NUMBER.fullmatch(text) else None


class ValueIndex:
    """An index of a parameter's values, which finds a number regardless of its notation."""

    def __init__(self, values: Iterable[str]) -> None:
        self._values = set(values)
        self._numbers: dict[Decimal, list[str]] | None = None

    def find_equal(self, text: str) -> list[str]:
        """Return `[text]` if it is a value, otherwise the values that equal it numerically.

        The exact match takes precedence so that versions such as 1.1 and 1.10 stay distinct.
        """
        if text in self._values:
            return [text]
        if (target := parse_number(text)) is None:
            return []
        if self._numbers is None:
            self._numbers = {}
            for value in self._values:
                if (number := parse_number(value)) is not None:
                    self._numbers.setdefault(number, []).append(value)
        return self._numbers.get(target, [])
