"""Parses the arguments of `Selection` methods into the fields of requests."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime

from farm.errors import InputError
from farm.model.selectors import parse_where
from farm.model.states import JOB_STATES, REASONS
from farm.model.values import make_unknown_name_error, prefix_errors
from farm.protocol.query import Filters
lazy from farm.model.units import parse_duration, parse_time

type Words = str | Iterable[str]
"""One or several strings, each of which may be a comma-separated list."""
type Where = Words | Mapping[str, object]


def _parse_words(value: Words, kind: str, choices: Sequence[str] = ()) -> frozenset[str]:
    words = [
        part.strip() for text in ([value] if isinstance(value, str) else value) for part in text.split(",")
    ]
    for word in words:
        if choices and word.lower() not in choices:
            raise make_unknown_name_error(kind, word, choices)
    return frozenset(map(str.lower, words) if choices else words)


def parse_filters(where: Where, state: Words, reason: Words, ran_on: Words, cause: Words) -> Filters:
    """Validate the filter arguments of `Client.select` and `Selection.filter`."""
    return Filters(
        {name: [texts] for name, texts in parse_where(where).items()},
        _parse_words(state, "state", JOB_STATES),
        _parse_words(reason, "reason", REASONS),
        _parse_words(ran_on, "node"),
        _parse_words(cause, "cause"),
    )


def parse_past_time(option: str, value: object, after: datetime | None = None) -> datetime | None:
    """Parse a date and time, an age, or a time of day.

    A time of day means its most recent occurrence, or the next one if that is not later than `after`.
    """
    if value is None:
        return None
    if isinstance(value, str) and re.fullmatch(r"([01][0-9]|2[0-3]):[0-9]{2}:[0-9]{2}", value.strip()):
        raise InputError(f"{option} {value} may be a time of day or an age; write it like 09:30, or 9h30m")
    try:
        seconds = time.time() - parse_duration(value)
    except InputError:
        with prefix_errors(f"{option} takes a date, or an age such as 7d"):
            seconds = parse_time(value, after=max(time.time() - 86_400, after.timestamp() if after else 0))
    return datetime.fromtimestamp(seconds, UTC)
