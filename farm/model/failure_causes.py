"""Classify failed attempts by their exit status and their normalized error message."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from zlib import crc32

from farm.model.records import Attempt
from farm.model.states import format_reason

_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_WORD = r"""[^\s'"`:;,()\[\]=]+"""
_VARIABLE_CHARACTER = re.compile(r"[0-9/*]")
_MIN_VALUE_LENGTH = 2


class FailureCause(NamedTuple):
    """A class of equivalent failures. `how` is the result of `format_reason`, such as `exit 3`."""

    reason: str
    how: str
    normalized_message: str

    @property
    def id(self) -> str:
        """The stable hash that `--cause` accepts."""
        return f"{crc32(f'{self.how} {self.normalized_message}'.encode(errors='replace')):08x}"


def normalize_message(message: str, params: Mapping[str, str]) -> str:
    """Replace the task-specific parts of `message` with `*`: parameter values, numbers and paths."""
    text = _ANSI_ESCAPE.sub("", message)
    for value in sorted(params.values(), key=len, reverse=True):
        # A one-character value could match an ordinary word of the message.
        if len(value) >= _MIN_VALUE_LENGTH and value in text:
            text = _mask_value(value, text)
    text = re.sub(_WORD, lambda word: "*" if _VARIABLE_CHARACTER.search(word[0]) else word[0], text)
    return " ".join(text.split())


def _mask_value(value: str, text: str) -> str:
    """Replace `value` in `text` with `*`, except where it is part of a longer word."""
    result, *rest = text.split(value)
    for segment in rest:
        result += (value if result[-1:].isalpha() or segment[:1].isalpha() else "*") + segment
    return result


def classify_failure(attempt: Attempt, params: Mapping[str, str]) -> FailureCause:
    """Return the failure class of `attempt`, whose task has the parameters `params`."""
    reason = attempt.reason or "lost"
    how = format_reason(reason, attempt.exit_code, attempt.signal)
    return FailureCause(reason, how, normalize_message(attempt.message or "", params))
