"""The `--format`, `--Format` and `--sort` options that squeue and sinfo share."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from farm.dialects.syntax import ParsedOptions
from farm.errors import InputError

_FIELD = re.compile(r"%(\.?)([0-9]{0,4})(all|[A-Za-z%-])")


class RowFormat:
    """A row's layout, from `--Format`, else `--format`, else `default`.

    `letters` maps each letter of `--format` to a field name, and `titles` each field name to its header.
    """

    def __init__(
        self, parsed: ParsedOptions, default: str, letters: Mapping[str, str], titles: Mapping[str, str]
    ) -> None:
        self._titles = titles
        self._parts: list[str | tuple[str, int, bool]] = []
        """Literal text, or a field as (name, width, whether it is aligned right)."""
        if "--Format" in parsed:
            self._parse_names(parsed.get_list("--Format"))
        else:
            self._parse_letters(parsed.get("--format") or default, letters)
        self.names = [part[0] for part in self._parts if isinstance(part, tuple)]

    def _parse_letters(self, text: str, letters: Mapping[str, str]) -> None:
        offset = 0
        for match in _FIELD.finditer(text):
            self._parts.append(text[offset : match.start()])
            offset = match.end()
            if match[3] == "%":
                self._parts.append("%")
            elif match[3] == "all":
                self._parts += [part for name in letters.values() for part in ("|", (name, 0, False))][1:]
            else:
                self._parts.append((_get_field_name(match[3], letters), int(match[2] or 0), bool(match[1])))
        self._parts.append(text[offset:])

    def _parse_names(self, items: Iterable[str]) -> None:
        for item in items:
            match = re.fullmatch(r"([^:]*)(:(\.?)([0-9]{0,4})(.*))?", item, re.DOTALL)
            if not match or (name := match[1].lower()) not in self._titles:
                raise InputError(f"Invalid job format specification: {item}")
            self._parts += (name, int(match[4] or 0) if match[2] else 20, bool(match[3])), match[5] or ""

    def format_header(self) -> str:
        """Return the row of titles."""
        return self.format_row(self._titles.get)

    def format_row(self, get_value: Callable[[str], object]) -> str:
        """Return the row whose fields have the values `get_value(name)`. A width pads or truncates."""

        def format_field(name: str, width: int, align_right: bool) -> str:
            text = str(get_value(name))
            return (text.rjust(width) if align_right else text.ljust(width))[:width] if width else text

        return "".join(part if isinstance(part, str) else format_field(*part) for part in self._parts)


def _get_field_name(letter: str, letters: Mapping[str, str]) -> str:
    if letter not in letters:
        raise InputError(f"Invalid format specification: %{letter}; use one of {''.join(sorted(letters))}")
    return letters[letter]


def sort_rows[Row](
    rows: list[Row],
    parsed: ParsedOptions,
    letters: Mapping[str, str],
    get_value: Callable[[Row, str], object],
) -> None:
    """Sort `rows` in place by `--sort`, such as `P,-t`. Digits within a value compare as numbers."""

    def get_key(name: str, row: Row) -> list[str | int]:
        parts = re.split("([0-9]{1,30})", str(get_value(row, name)))
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    for item in reversed(parsed.get_list("--sort")):
        name = _get_field_name(item.lstrip("+-#"), letters)
        rows.sort(key=partial(get_key, name), reverse=item.startswith("-"))
