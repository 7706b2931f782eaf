"""Parse Slurm's filename patterns, such as `%x-%A_%3a.out`."""

import re
from collections.abc import Mapping

from farm.dialects.patterns import INDEX, JOB, NODE, PathVariable
from farm.dialects.slurm.notation import INDEX_DIGITS, NO_INDEX

_NON_ARRAY_VALUES = {"a": str(NO_INDEX), "b": str(NO_INDEX % 10)}
_NUMERIC_VARIABLES = dict.fromkeys("jJA", JOB) | {
    "a": INDEX,
    "b": PathVariable("last_digit"),
    "r": PathVariable("restart_count"),
}


def parse_file_pattern(path: str, values: Mapping[str, str], *, array: bool) -> list[str | PathVariable]:
    """Convert `path` to a pattern. `values` maps format letters to values known at submission."""
    if "\\" in path:
        return [path.replace("\\", "")]
    literals = {"%": "%", "n": "0", "t": "0", **({} if array else _NON_ARRAY_VALUES), **values}
    parts: list[str | PathVariable] = []
    for text in re.split(r"(%[0-9]{0,2}[A-Za-z%])", path):
        letter = text[-1] if re.fullmatch(r"%[0-9]{0,2}.", text) else ""
        width = min(int(text[1:-1] or 0), 10) if letter else 0
        if letter in literals:
            parts.append(literals[letter].zfill(width) if literals[letter].isdecimal() else literals[letter])
        elif letter in ("j", "J") and array:
            parts += JOB, INDEX._replace(width=INDEX_DIGITS)
        elif letter in _NUMERIC_VARIABLES:
            parts.append(_NUMERIC_VARIABLES[letter]._replace(width=width))
        else:
            parts.append(NODE if letter == "N" else text)
    return parts
