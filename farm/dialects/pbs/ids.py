"""PBS's job ids: `12.farm`, `12[].farm` and `12[3].farm`."""

import re

SERVER = "farm"
# Accept only this server name as a suffix, because `01.align.sh` must be treated as a job name.
_ID = re.compile(rf"([0-9]{{1,15}})(?:\[([0-9,:-]*)\])?(?:\.{SERVER}(?:@{SERVER})?)?")


def format_id(job: object, index: object = None) -> str:
    """Format a job id. `index` is None for a plain job and "" for a whole array."""
    return f"{job}.{SERVER}" if index is None else f"{job}[{index}].{SERVER}"


def parse_id(text: str) -> str | None:
    """Convert a PBS id to a selector, or return None if `text` is not an id."""
    # Some clients pass on qsub's output with its newline.
    match = _ID.fullmatch(text.strip())
    return match and match[1] + (f".{match[2]}" if match[2] else "")
