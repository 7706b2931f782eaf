"""Parse the scalar and list values of options, which come from the command line, Python or TOML."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
lazy from difflib import get_close_matches

from farm.errors import InputError
from farm.model import limits

MAX_LISTED_NAMES = 5
"""The maximum number of names that a message lists."""
_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")


def quote_value(value: object) -> str:
    """Return `repr(value)`, truncated to 80 characters, for use in a message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def format_names(names: Sequence[object]) -> str:
    """Join the first MAX_LISTED_NAMES of `names`, and append the count of the rest."""
    suffix = f" and {len(names) - MAX_LISTED_NAMES:,} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(map(str, names[:MAX_LISTED_NAMES])) + suffix


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prefix the message of any InputError raised in the block with `location`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def make_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return an error for a `name` that is not in `known`, suggesting the closest match."""
    names = sorted(known)
    if close_matches := get_close_matches(str(name), names, 1):
        hint = f"did you mean {close_matches[0]!r}?"
    elif len(names) > 12:
        hint = f"use one such as {', '.join(names[:12])}"
    else:
        hint = f"use one of {', '.join(names)}" if names else "none is defined"
    return InputError(f"unknown {kind} {quote_value(name)}; {hint}")


def parse_text(value: object) -> str:
    """Convert a scalar to a string that `exec` accepts. Bytes that are not UTF-8 become surrogates."""
    if isinstance(value, str):
        text = str(value)
    elif isinstance(value, bool):
        text = "true" if value else "false"
    elif isinstance(value, bytes | os.PathLike):
        text = os.fsdecode(value)
    elif value is None or isinstance(value, Iterable) or callable(value):
        raise InputError(f"{quote_value(value)} is not a single value; give text or a number")
    else:
        text = str(value)
    if "\0" in text:
        raise InputError(
            f"{quote_value(text)} contains a NUL character, which cannot be passed to a program; remove it"
        )
    if not text.isascii():
        try:
            os.fsencode(text)
        except UnicodeEncodeError:
            raise InputError(
                f"{quote_value(text)} cannot be encoded for a program; give valid text"
            ) from None
    return text


def parse_nonblank(value: object) -> str:
    """Convert `value` to a string, and reject a blank one."""
    if isinstance(value, bool) or not (text := parse_text(value)).strip():
        raise InputError(f"{quote_value(value)} is no value; give non-blank text or omit the option")
    return text


def parse_path(value: object) -> str:
    """Convert `value` to a path and expand `~`, since no shell does that for a job file."""
    return os.path.expanduser(parse_nonblank(value))


def parse_boolean(value: object) -> bool:
    """Accept a bool, or the text `true` or `false` in any case."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    raise InputError(f"{quote_value(value)} is not true or false")


def parse_integer(value: object, minimum: int = 0, maximum: int = limits.COUNT) -> int:
    """Parse an integer from `minimum` to `maximum` inclusive."""
    text = str(value).strip()
    if not _INTEGER.fullmatch(text) or not minimum <= int(text) <= maximum:
        raise InputError(f"{quote_value(value)} is not a whole number from {minimum} to {maximum:,}")
    return int(text)


def to_list(value: Any) -> list[Any]:
    """Return the items of a repeatable option. A scalar or a mapping is a single item."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return [value]
    return list(value)


def parse_pairs(value: object, example: str) -> list[tuple[str, Any]]:
    """Return (name, value) pairs from `NAME=VALUE` strings and mappings. Errors quote `example`."""
    pairs: list[tuple[str, Any]] = []
    for item in to_list(value):
        if isinstance(item, Mapping):
            pairs += [(parse_text(name), item_value) for name, item_value in item.items()]
            continue
        name, equals, item_value = parse_text(item).partition("=")
        if not name or not equals:
            raise InputError(f"{quote_value(item)} is not NAME=VALUE; write it like {example}")
        pairs.append((name, item_value))
    return pairs


def count_bytes(text: str) -> int:
    """Return the length of `text` in UTF-8 bytes."""
    return len(text) if text.isascii() else len(text.encode("utf-8", "replace"))
