"""Repeat each word that contains a list parameter of `--group-by`, once for each row of the task's group."""

import re
from collections.abc import Collection, Iterator, Sequence

from farm.errors import InputError
from farm.model.command.placeholders import Placeholder, Segment, Values, get_placeholders
from farm.model.command.shell_syntax import PLACEHOLDER_MARKER
from farm.model.command.shell_words import iter_argument_spans
from farm.model.sweep.axes import LIST_SEPARATOR

_COMPOUND_WORD = re.compile(r"\s|\$\(|`")


def find_list_placeholder(segments: Sequence[Segment], list_names: Collection[str]) -> Placeholder | None:
    """Return the first placeholder in `segments` whose parameter is one of `list_names`."""
    return next((each for each in get_placeholders(segments) if each.name in list_names), None)


def split_rows(values: Values, list_names: Sequence[str]) -> list[Values]:
    """Return a copy of `values` for each row of the group, in which the list parameters are scalars."""
    columns = (values[name].split(LIST_SEPARATOR) for name in list_names)
    return [{**values, **dict(zip(list_names, row, strict=True))} for row in zip(*columns, strict=True)]


def check_word(segments: Sequence[Segment], placeholder: Placeholder) -> None:
    """Reject a word that is probably a whole command, since repeating it is not what the user means."""
    if _COMPOUND_WORD.search("".join(segment for segment in segments if isinstance(segment, str))):
        raise make_list_error(placeholder, "a word that contains whitespace or a command substitution")


def make_list_error(placeholder: Placeholder, location: str) -> InputError:
    """Return the error for a list parameter in a `location` that takes a single value."""
    return InputError(
        f"{placeholder} expands to one word for each row of the group, so it cannot be used in {location}; "
        f"pass it as an argument, or add {placeholder.name} to --group-by"
    )


class ListLine:
    """A shell line that contains list parameters. Row N of the parameter `name` is called `name N`."""

    def __init__(self, segments: Sequence[Segment], list_names: Sequence[str]) -> None:
        self._list_names = list_names
        # One segment for each character, so that offsets in the line are also indices.
        items: list[Segment] = [
            item for segment in segments for item in (segment if isinstance(segment, str) else [segment])
        ]
        line = "".join(item if isinstance(item, str) else PLACEHOLDER_MARKER for item in items)
        self._parts: list[tuple[Sequence[Segment], bool]] = []
        """Consecutive parts of the line, each with True if it is a word to repeat."""
        position = 0
        for start, end in iter_argument_spans(line):
            if placeholder := find_list_placeholder(items[start:end], list_names):
                check_word(items[start:end], placeholder)
                self._parts += [(items[position:start], False), (items[start:end], True)]
                position = end
        self._parts.append((items[position:], False))
        for part, is_repeated in self._parts:
            if not is_repeated and (placeholder := find_list_placeholder(part, list_names)):
                raise make_list_error(placeholder, "a program name, an assignment or a redirection")

    def iter_segments(self, row_count: int) -> Iterator[Segment]:
        """Yield the segments of the line for a group of `row_count` rows."""
        for part, is_repeated in self._parts:
            for row in range(row_count if is_repeated else 1):
                yield " " if row else ""
                for item in part:
                    if isinstance(item, Placeholder) and item.name in self._list_names:
                        yield item._replace(name=f"{item.name} {row}")
                    else:
                        yield item

    def flatten_rows(self, rows: Sequence[Values]) -> Values:
        """Return the values that `iter_segments` refers to."""
        items = {f"{name} {index}": row[name] for index, row in enumerate(rows) for name in self._list_names}
        return {**rows[0], **items}
