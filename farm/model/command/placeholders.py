"""Parse and expand placeholders such as `{index:04}` and `{f.stem}`."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from farm.errors import InputError
from farm.model.sweep.parameters import BUILT_IN_NAMES, normalize_parameter_name

type Values = Mapping[str, str]
"""A task's parameters, with `index` and `job`."""

_BODY = r"[^\W\d](?:[\w -]{0,200}\w)?(?:\.\w+){0,8}(?::[\w.<>^]{1,12})?"
_BRACES = re.compile(rf"\{{(\{{{_BODY}\}})\}}|(?<!\$)\{{({_BODY})\}}")
_PADDING = re.compile(r"0([0-9]{1,2})d?")
_PYTHON_FORMAT = re.compile(r"[<>^]?[0-9]*(\.[0-9]+)?[defgsx]")


def _get_basename(path: str) -> str:
    return posixpath.basename(path.rstrip("/"))


_PATH_ACCESSORS: dict[str, Callable[[str], str]] = {
    "name": _get_basename,
    "stem": lambda path: posixpath.splitext(_get_basename(path))[0],
    "suffix": lambda path: posixpath.splitext(_get_basename(path))[1],
    "parent": lambda path: posixpath.dirname(path.rstrip("/") or path) or ".",
}


class Placeholder(NamedTuple):
    """A parameter `name`, the path accessors to apply to its value, and a zero-padding `width`."""

    name: str
    parts: tuple[str, ...] = ()
    width: int = 0

    def render(self, value: str) -> str:
        """Return the replacement text for a parameter whose value is `value`."""
        for part in self.parts:
            value = _PATH_ACCESSORS[part](value)
        return value.zfill(self.width)

    def __str__(self) -> str:
        return "{" + ".".join((self.name, *self.parts)) + f":0{self.width}" * bool(self.width) + "}"


type Segment = str | Placeholder


def split_placeholders(text: str, names: Sequence[str]) -> list[Segment]:
    """Split `text` into literals and placeholders. Braces of other languages, as in awk, stay literal."""
    if "{" not in text:
        return [text]
    segments: list[Segment] = []
    position = 0
    for match in _BRACES.finditer(text):
        segment = match[1] or _parse_placeholder(match[2], names)
        if segment is not None:
            segments += (text[position : match.start()], segment)
            position = match.end()
    segments.append(text[position:])
    return segments


def escape_placeholders(text: str) -> str:
    """Double the braces in `text`, so that `split_placeholders` treats all of it as literal."""
    return re.sub(rf"(?<!\$)\{{{_BODY}\}}", r"{\g<0>}", text)


def get_placeholders(segments: Sequence[Segment]) -> list[Placeholder]:
    """Return the placeholders in `segments`."""
    return [segment for segment in segments if not isinstance(segment, str)]


def compile_segments(segments: Sequence[Segment]) -> Callable[[Values], str]:
    """Compile `segments` into a function from a task's values to the expanded text."""
    placeholders = get_placeholders(segments)
    format_string = "".join(
        segment.replace("%", "%%") if isinstance(segment, str) else "%s" for segment in segments
    )
    if not placeholders:
        constant = format_string % ()
        return lambda values: constant
    if len(placeholders) == 1 and placeholders[0] == Placeholder(placeholders[0].name):
        name = placeholders[0].name
        return lambda values: format_string % values[name]
    return lambda values: (
        format_string % tuple(placeholder.render(values[placeholder.name]) for placeholder in placeholders)
    )


def _parse_placeholder(body: str, names: Sequence[str]) -> Placeholder | None:
    """Parse the text between braces. Return None if it is not a placeholder, and reject a likely typo."""
    path, colon, format_spec = body.partition(":")
    word, *parts = path.split(".")
    name = normalize_parameter_name(word)
    padding = _PADDING.fullmatch(format_spec)
    known_parts = all(part in _PATH_ACCESSORS for part in parts)
    if name not in names and name not in BUILT_IN_NAMES:
        if re.fullmatch(r"\w+", word) and known_parts and (padding or not colon):
            known = ", ".join(f"{{{name}}}" for name in (*BUILT_IN_NAMES, *names[:30]))
            raise InputError(
                f"unknown placeholder {{{body}}}; use {known}, or write {{{{{body}}}}} to keep it"
            )
        return None
    if name + "_" in names and name in BUILT_IN_NAMES:
        raise InputError(
            f"{{{name}}} is ambiguous; write {{{name}_}} for the column, or use $FARM_{name.upper()}"
        )
    if not known_parts:
        raise InputError(
            f"unknown placeholder {{{body}}}; a path has the parts .{', .'.join(_PATH_ACCESSORS)}"
        )
    if colon and not padding:
        if _PYTHON_FORMAT.fullmatch(format_spec) or (name == "index" and format_spec.isdigit()):
            raise InputError(
                f"{{{body}}} has an unknown format; only zero padding is supported: {{{path}:04}}"
            )
        return None
    return Placeholder(name, tuple(parts), int(padding[1]) if padding else 0)
