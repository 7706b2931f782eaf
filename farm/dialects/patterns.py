"""Path patterns that contain the job id, task index or node name."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farm.dialects.notes import PATH_MARKERS
from farm.errors import InputError
from farm.model.command.placeholders import escape_placeholders, get_placeholders, split_placeholders
from farm.model.values import quote_value


class PathVariable(NamedTuple):
    """A variable in a path: `job`, `index` or a key of PATH_MARKERS, padded with zeros to `width`."""

    name: str
    width: int = 0


type PathPattern = Sequence[str | PathVariable]
JOB, INDEX, NODE = PathVariable("job"), PathVariable("index"), PathVariable("node")
_SHELL_EXPRESSIONS = {"restart_count": "$((FARM_ATTEMPT - 1))", "last_digit": "$((FARM_INDEX % 10))"}


def _get_marker(part: str | PathVariable) -> str | None:
    return PATH_MARKERS.get(part.name) if isinstance(part, PathVariable) else None


def is_completed_on_node(pattern: PathPattern) -> bool:
    """Return True if `pattern` has a variable for which the model has no placeholder."""
    return any(map(_get_marker, pattern))


def compute_marker_values(node: str, index: int, attempt: int) -> dict[str, str]:
    """Return the value of each variable in PATH_MARKERS, as `to_shell_word` computes it on the node."""
    return {"node": node, "restart_count": str(attempt - 1), "last_digit": str(index % 10)}


def merge_literals(pattern: PathPattern) -> list[str | PathVariable]:
    """Return `pattern` with adjacent strings concatenated."""
    parts: list[str | PathVariable] = []
    for part in pattern:
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return parts


def to_placeholder_text(pattern: PathPattern) -> str:
    """Convert a path or shell line to the model's syntax, with `{job}` and `{index}` placeholders."""
    parts = merge_literals([_get_marker(part) or part for part in pattern])
    text = "".join(
        escape_placeholders(part)
        if isinstance(part, str)
        else "{" + part.name + f":0{part.width}" * bool(part.width) + "}"
        for part in parts
    )
    if len(get_placeholders(split_placeholders(text, ()))) != sum(
        isinstance(part, PathVariable) for part in parts
    ):
        raise InputError(f"in {quote_value(text)} a number follows $ or stands in braces; remove them")
    return text


def to_shell_word(pattern: PathPattern) -> str:
    """Convert `pattern` to one quoted bash word that expands on the node."""

    def format_part(part: str | PathVariable) -> str:
        if isinstance(part, str):
            return shlex.quote(part)
        variable = _SHELL_EXPRESSIONS.get(part.name, f'"$FARM_{part.name.upper()}"')
        return f"$(printf %0{part.width}d {variable})" if part.width else variable

    return "".join(map(format_part, pattern))


def substitute_variables(
    path: str, names: re.Pattern[str], values: Mapping[str, PathPattern]
) -> list[str | PathVariable]:
    """Replace each match of `names` in `path` with its entry in `values`. `names` has one group."""
    parts: list[str | PathVariable] = []
    for index, text in enumerate(names.split(path)):
        parts += values[text] if index % 2 else [text]
    return parts


def resolve_output_path(path: list[str | PathVariable], directory: str, default: PathPattern) -> PathPattern:
    """Return the output file for `path`.

    `default` is the file name to use if `path` is empty or is a directory. A relative `path` is checked
    against `directory`.
    """
    parts = merge_literals(path)
    if parts in ([], [""]):
        return default
    is_literal = len(parts) == 1 and isinstance(parts[0], str)
    if str(parts[-1]).endswith("/"):
        return [*parts, *default]
    if is_literal and os.path.isdir(os.path.join(directory, str(parts[0]))):
        return [*parts, "/", *default]
    return parts
