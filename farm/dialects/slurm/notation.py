"""Parse and format Slurm's job ids, durations, sizes and timestamps."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta

from farm.dialects.formatting import format_hms
from farm.errors import InputError
from farm.model.units import parse_time as parse_farm_time
from farm.model.values import quote_value

INDEX_DIGITS = 9
"""Each array task needs a unique numeric id: the job id followed by the index, padded to this width."""
NO_INDEX = 4294967294
STEP_PROCESS = "farm-srun"
"""The process name that srun sets, so that signals can be sent to job steps only."""
NAMED_TIMES = {"midnight": "00:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}
_ID = re.compile(r"([0-9]{1,24})(?:_(?:([0-9]{1,15})|\[([0-9,:-]+)(?:%[0-9]+)?\]|\*))?")


def parse_id(text: str) -> str | None:
    """Convert `12`, `12_3`, `12_[1-4]` or a numeric task id to a selector. Return None for other text."""
    if not (match := _ID.fullmatch(text)):
        return None
    if len(match[1]) > INDEX_DIGITS:
        return f"{match[1][:-INDEX_DIGITS]}.{int(match[1][-INDEX_DIGITS:])}"
    return match[1] + (f".{indices}" if (indices := match[2] or match[3]) else "")


def split_ids(texts: Iterable[str]) -> list[str]:
    """Split lists of ids at commas and whitespace, except inside brackets."""
    return [item for text in texts for item in re.findall(r"(?:\[[^]]*]|[^,\s])+", text)]


def parse_time(text: str) -> int:
    """Parse a time limit to seconds, rounded up to minutes. A bare number is minutes; 0 is unlimited."""
    if text.lower() in ("-1", "unlimited", "infinite"):
        return 0
    if not (match := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)):
        raise InputError(f"{quote_value(text)} is not minutes, m:s, h:m:s or d-h:m:s")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86_400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return -(-seconds // 60) * 60


def parse_size(text: str) -> int:
    """Parse a size to bytes, rounded up to megabytes. A bare number is megabytes."""
    if not (match := re.fullmatch(r"([0-9]{1,15})(?:([kmgt])b?)?", text.lower())):
        raise InputError(f"{quote_value(text)} is not a whole number with K, M, G or T")
    byte_count: int = int(match[1]) * 1024 ** " kmgt".index(match[2] or "m")
    return -(-byte_count // 2**20) * 2**20


def parse_timestamp(text: str) -> datetime:
    """Parse `now`, `now+1hour`, `now-2days`, `16:00`, `tomorrow`, or a date and time."""
    midnight = datetime.now().replace(hour=0, minute=0, second=0, microsecond=0)
    if text in ("today", "tomorrow"):
        return (midnight + timedelta(days=text == "tomorrow")).astimezone()
    time_text = NAMED_TIMES.get(text, text)
    timestamp = parse_farm_time(re.sub(r"^now[-+](.*)", r"+\1" + "s" * text[-1:].isdigit(), time_text))
    if text.startswith("now-"):
        timestamp = 2 * datetime.now().timestamp() - timestamp
    try:
        return datetime.fromtimestamp(timestamp).astimezone()
    except ValueError, OverflowError:
        raise InputError(f"{quote_value(text)} is too far from now") from None


def format_duration(seconds: float, *, short: bool = False) -> str:
    """Format as `[d-]hh:mm:ss`. With `short`, omit leading zeros as squeue does."""
    days, remainder = divmod(int(seconds), 86_400)
    text = format_hms(remainder)
    return f"{days}-{text}" if days else text.removeprefix("00:").removeprefix("0") if short else text


def format_memory(amount: int) -> str:
    """Format `amount` bytes in whole megabytes or gigabytes."""
    megabytes = -(-amount // 2**20)
    return "0" if not amount else f"{megabytes}M" if megabytes % 1024 else f"{megabytes // 1024}G"
