"""Validate names, and expand host ranges such as `calc[1-10]`."""

import re
from collections.abc import Iterator
from itertools import islice

from farm.errors import InputError
from farm.model import limits
from farm.model.values import parse_text, quote_value, to_list

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_ITEM = re.compile(r"(?:\[[^\]]*\]|[^,\s])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_NUMBERS = re.compile(r" *([0-9]{1,18})(?:-([0-9]{1,18}))? *")


def check_name(kind: str, text: str) -> str:
    """Return `text` if it is a valid node, group, step, template, resource or tag name."""
    if not isinstance(text, str) or not _NAME.fullmatch(text) or len(text) > limits.NAME_LENGTH:
        raise InputError(
            f"{quote_value(text)} is not a valid {kind} name; "
            f"use up to {limits.NAME_LENGTH} letters, digits, '_', '.' and '-', not starting with '.' or '-'"
        )
    return text


def expand_hosts(hosts: object) -> list[str]:
    """Expand a host list such as `calc[1-3,07],gpu1`, or several, to distinct names in input order."""
    items = []
    for text in map(parse_text, to_list(hosts)):
        items += _ITEM.findall(text) or [text]
    names = list(islice((name for item in items for name in _expand_range(item)), limits.HOSTS + 1))
    if len(names) > limits.HOSTS:
        raise InputError(
            f"{quote_value(hosts)} names more than {limits.HOSTS:,} nodes; use a group or fewer names"
        )
    return [check_name("node", name) for name in dict.fromkeys(names)]


def _expand_range(item: str) -> Iterator[str]:
    brackets = _BRACKETS.search(item)
    if brackets is None or item.count("[") > 16:
        yield item
        return
    for part in brackets[1].split(","):
        match = _NUMBERS.fullmatch(part)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise InputError(
                f"{quote_value(item)} is not a host range; write it like calc[1-4,7] or calc[01-16]"
            )
        for number in range(int(match[1]), int(match[2] or match[1]) + 1):
            prefix = item[: brackets.start()] + str(number).zfill(len(match[1]))
            yield from (prefix + suffix for suffix in _expand_range(item[brackets.end() :]))
