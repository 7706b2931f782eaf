"""Format counts, times, sizes and states for display."""

import os
from collections.abc import Mapping
from datetime import datetime
from typing import TextIO

from farm.model.states import format_reason as format_reason
from farm.model.units import format_duration, format_size

_STATE_COLORS = {
    **dict.fromkeys(("succeeded", "up", "ok"), 32),
    **dict.fromkeys(("failed", "unknown", "silent", "problem"), 31),
    **dict.fromkeys(("held", "cancelling", "cancelled", "skipped", "drained", "stopping", "note"), 33),
    **dict.fromkeys(("running", "finishing", "starting"), 36),
}
_FAILURE_PHRASES = {
    "memory": "ran out of memory",
    "timeout": "exceeded the time limit",
    "missing_output": "did not write a declared output file",
    "launch": "failed to start",
    "lost": "failed because a node or runner was lost",
}
_SIGPIPE_REASONS = ("exit 141", "signal PIPE")


def escape_control_characters(text: str) -> str:
    """Replace non-printable characters with escapes, so that `text` cannot control a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def is_terminal(stream: TextIO) -> bool:
    """Return True if `stream` is a terminal that supports cursor movement."""
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def supports_color(stream: TextIO) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


def colorize_state(state: str) -> str:
    """Wrap `state`, which may be padded with spaces, in its ANSI color."""
    color = _STATE_COLORS.get(state.strip())
    return f"\x1b[{color}m{state}\x1b[0m" if color else state


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_pairs(pairs: Mapping[str, object] | None) -> str:
    return " ".join([f"{name}={value}" for name, value in pairs.items()]) if pairs else ""


def format_state_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {state}" for state, number in counts.items() if number)


def expand_reason(how: str) -> str:
    """Return the result of `format_reason` in a form that needs no manual, such as "ran out of memory"."""
    if how in _SIGPIPE_REASONS:
        return f"{how} (SIGPIPE: a command wrote to a closed pipe)"
    return _FAILURE_PHRASES.get(how, how)


def describe_reason(reason: str | None, exit_code: int | None, signal_number: int | None) -> str:
    """Return how an attempt failed, such as "exit 3" or "ran out of memory", or "" if `reason` is None."""
    return expand_reason(format_reason(reason, exit_code, signal_number))


def describe_failure(reason: str, how: str) -> str:
    """Return a verb phrase for failed tasks, such as "failed with exit 3". `how` is from `format_reason`."""
    return _FAILURE_PHRASES.get(reason) or f"failed with {expand_reason(how)}"


def format_seconds(seconds: float | None) -> str:
    """Format a measured duration, or return "" if it is unknown."""
    return "" if seconds is None else format_duration(max(seconds, 0))


def format_timestamp(timestamp: datetime | None) -> str:
    """Format `timestamp` in local time to the second, or return "" if it is unknown."""
    return timestamp.astimezone().isoformat(" ", "seconds")[:19] if timestamp else ""


def format_elapsed(start: datetime | None, end: datetime | None) -> str:
    """Format the time from `start` to `end`, or to now if `end` is None."""
    if start is None:
        return ""
    return format_seconds(((end or datetime.now(start.tzinfo)) - start).total_seconds())


def format_bytes(size: int | None) -> str:
    """Format a measured size, or return "" if it is unknown."""
    return "" if size is None else format_size(size)


def format_result(cells: Mapping[str, object] | None) -> str:
    """Return the first cells of a task's result as a short line."""
    pairs = list((cells or {}).items())[:4]
    texts = (
        f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}" for name, value in pairs
    )
    return " ".join(text[:40] for text in texts)
