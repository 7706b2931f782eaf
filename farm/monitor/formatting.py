"""Formatting functions for the templates, in addition to those of `farm.display.text`."""

import json
from datetime import datetime

from farm.display.text import format_count, format_seconds

_MAX_CELL_LENGTH = 200


def format_age(now: datetime, timestamp: datetime) -> str:
    """Return the age of `timestamp` in its largest unit, such as "3 hours ago"."""
    seconds = max(0, (now - timestamp).total_seconds())
    for unit, unit_seconds in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= unit_seconds:
            return f"{format_count(int(seconds // unit_seconds), unit)} ago"
    return "just now"


def format_run_time(seconds: float | None) -> str:
    """Format a duration, with a resolution of 0.1 ms below 10 ms."""
    return f"{seconds * 1000:.1f}ms" if seconds is not None and seconds < 0.01 else format_seconds(seconds)


def format_cell(value: object) -> str:
    """Format and truncate a result value for a table."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.6g}"
    return (value if isinstance(value, str) else json.dumps(value))[:_MAX_CELL_LENGTH]
