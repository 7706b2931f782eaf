"""Expand `--glob`. A `{name}` in the pattern captures a parameter, which also joins it to other sources."""

import glob
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from farm.errors import InputError
from farm.model import limits
from farm.model.sweep.axes import TableAxis
from farm.model.sweep.globs import find_paths
from farm.model.sweep.parameters import check_parameter
from farm.model.values import prefix_errors, quote_value

_CAPTURE = re.compile(r"\{(\{[^\W\d]\w*\})\}|\{([^\W\d]\w*)\}")
_MARKER = "\0"


def expand_globs(
    tables: Sequence[TableAxis], globs: Iterable[tuple[str, str]], directory: str
) -> list[TableAxis]:
    """Return `tables` and a table for each (name, pattern). Tables that share a capture are joined."""
    result = list(tables)
    for name, pattern in globs:
        matches = _match_pattern(name, pattern, directory)
        captures = set(matches.names[1:])
        index = next((n for n, table in enumerate(result) if not captures.isdisjoint(table.names)), None)
        if index is None:
            result.append(matches)
            continue
        with prefix_errors(f"--glob {name}"):
            result[index] = _join_tables(result[index], matches, allow_extra_paths=index < len(tables))
    return result


def _match_pattern(name: str, pattern: str, directory: str) -> TableAxis:
    """Return the sorted paths that match `pattern`, with their captures. Both may be relative."""
    marked_pattern = _CAPTURE.sub(lambda match: match[1] or _MARKER, pattern)
    found_paths = find_paths(re.sub(rf"\*?(?:{_MARKER}\*?)+", "*", marked_pattern), directory)
    paths = sorted(set(islice(found_paths, limits.TABLE_ROWS + 1)))
    with prefix_errors(f"--glob {name}"):
        captures = [check_parameter(match[2]) for match in _CAPTURE.finditer(pattern) if match[2]]
        rows: list[Sequence[str]] = list(
            _iter_captures(paths, marked_pattern, captures) if captures else zip(paths)
        )
        if rows:
            return TableAxis.from_rows([name, *dict.fromkeys(captures)], rows)
    raise InputError(f"--glob: nothing matches {quote_value(pattern)} in {directory}; check the pattern")


def _iter_captures(paths: Iterable[str], marked_pattern: str, captures: list[str]) -> Iterator[Sequence[str]]:
    """Yield each matching path followed by its captured values. Reject a path with two interpretations."""
    literals = glob.translate(_collapse_slashes(marked_pattern), recursive=True, include_hidden=True)
    expression, *suffixes = literals.split(_MARKER)
    for index, (capture, suffix) in enumerate(zip(captures, suffixes, strict=True)):
        first_index = captures.index(capture)
        expression += (f"(?P<c{index}>[^/]+)" if first_index == index else f"(?P=c{first_index})") + suffix
    greedy = re.compile(expression)
    non_greedy = re.compile(re.sub(r"(\[\^/\]|(?<!\\)\.)([*+])", r"\1\2?", expression))
    for path in paths:
        longest, shortest = (regex.match(_collapse_slashes(path)) for regex in (greedy, non_greedy))
        if not (longest and shortest):
            continue
        for capture, first, second in zip(
            dict.fromkeys(captures), longest.groups(), shortest.groups(), strict=True
        ):
            if first != second:
                raise InputError(
                    f"in {quote_value(path)}, {{{capture}}} may be {quote_value(first)} or "
                    f"{quote_value(second)}; add the literal text that delimits it to the pattern"
                )
        yield path, *longest.groups()


def _collapse_slashes(path: str) -> str:
    return re.sub("//+", "/", path)


def _join_tables(table: TableAxis, matches: TableAxis, *, allow_extra_paths: bool) -> TableAxis:
    """Join `matches` to `table` on the captures that both have. Every row of `table` needs a match."""
    keys = [name for name in matches.names[1:] if name in table.names]
    added_names = [name for name in matches.names if name not in keys]

    def format_key(key: Sequence[str]) -> str:
        return ", ".join(f"{name}={quote_value(value)}" for name, value in zip(keys, key, strict=True))

    rows_by_key: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for key, row in zip(matches.iter_rows(keys), matches.iter_rows(added_names), strict=True):
        rows_by_key.setdefault(key, []).append(row)
    table_keys = dict.fromkeys(table.iter_rows(keys))
    if missing_key := next((key for key in table_keys if key not in rows_by_key), None):
        raise InputError(f"no path has {format_key(missing_key)}; add the file, or correct the pattern")
    warnings = list(table.warnings)
    if extra_key := next((key for key in rows_by_key if key not in table_keys), None):
        path = quote_value(rows_by_key[extra_key][0][0])
        if not allow_extra_paths:
            raise InputError(
                f"{path} has {format_key(extra_key)}, but no path of --glob {table.names[0]} does; "
                "add that file, or correct the pattern"
            )
        warnings.append(f"{path} gets no task, because no row of the table has {format_key(extra_key)}")
    # Two paths on each side would be multiplied, which pairs R1 of one lane with R2 of another.
    if len(table_keys) < table.count:
        seen_keys = set()
        for key in table.iter_rows(keys):
            if key in seen_keys and len(rows_by_key[key]) > 1:
                raise InputError(
                    f"several paths and several rows have {format_key(key)}, so their pairing is "
                    "ambiguous; capture the part that distinguishes them, as in {sample}_L{lane}"
                )
            seen_keys.add(key)
    joined = TableAxis.from_rows(
        [*table.names, *added_names],
        (
            (*row, *added)
            for key, row in zip(table.iter_rows(keys), table.iter_rows(table.names), strict=True)
            for added in rows_by_key[key]
        ),
    )
    joined.warnings = warnings
    return joined
