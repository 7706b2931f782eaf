"""Extract the table of samples from an Illumina sample sheet of version 1 or 2."""

import re
from collections.abc import Iterable, Iterator

from farm.errors import InputError
from farm.model.values import format_names

_SECTION_HEADING = re.compile(r'"?\[(\w+)\]"?[\s,;"]*')
_FIRST_SECTIONS = ("header", "data", "bclconvert_data")
_DATA_SECTIONS = ("data", "bclconvert_data")


def is_illumina_sheet(first_lines: Iterable[str]) -> bool:
    """Return True if one of `first_lines` is a section heading with which such a sheet starts."""
    headings = map(_SECTION_HEADING.fullmatch, first_lines)
    return any(heading and heading[1].lower() in _FIRST_SECTIONS for heading in headings)


def iter_data_lines(lines: Iterable[str]) -> Iterator[str]:
    """Yield `lines` with those outside the data section blanked, which preserves line numbers."""
    sections: list[str] = []
    in_data_section = has_data_section = False
    for line in lines:
        if heading := _SECTION_HEADING.fullmatch(line):
            sections.append(heading[1])
            in_data_section = heading[1].lower() in _DATA_SECTIONS
            if in_data_section and has_data_section:
                raise InputError(f"[{heading[1]}] is the second section of samples; keep one")
            has_data_section |= in_data_section
        yield line if in_data_section and not heading else "\n"
    if not has_data_section:
        raise InputError(
            f"the Illumina sheet has no [Data] or [BCLConvert_Data] section, only {format_names(sections)}"
        )
