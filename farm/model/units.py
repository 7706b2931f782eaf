"""Parse and format sizes, durations and timestamps."""

import re
import time
from datetime import date, datetime, timedelta
from datetime import time as time_of_day

from farm.errors import InputError
from farm.model import limits
from farm.model.values import quote_value

_AMOUNT = r"[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}"
_SIZE = re.compile(rf"({_AMOUNT}) *(?:([kmgtp])(?:i?b)?|b)")
_PREFIXES = "BKMGTP"
_AMOUNT_WITH_UNIT = re.compile(rf"({_AMOUNT}) *([a-z]+) *")
_CLOCK = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}):([0-5]?[0-9]):([0-5]?[0-9](?:\.[0-9]+)?)")
_SECONDS_PER_UNIT = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
        ("w week weeks", 604_800),
    )
    for name in names.split()
}


def parse_size(value: object) -> int:
    """Return the bytes in `4G`, `512MiB` or an int. All prefixes are powers of 1024."""
    if isinstance(value, int) and not isinstance(value, bool):
        size = value
    elif value == "0":
        size = 0
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        size = round(float(match[1]) * 1024 ** _PREFIXES.index((match[2] or "b").upper()))
    else:
        raise InputError(f"{quote_value(value)} is not a size; give a number and a unit, such as 500M or 4G")
    if not 0 <= size <= limits.SIZE_BYTES:
        raise InputError(f"{quote_value(value)} is not a size from 0 to {format_size(limits.SIZE_BYTES)}")
    return size


def parse_duration(value: object) -> float:
    """Return the seconds in `90s`, `1h30m`, `1:30:00`, `2-00:00:00`, a timedelta or a number."""
    if isinstance(value, timedelta):
        seconds: float | None = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    else:
        seconds = _parse_duration_text(str(value).strip().lower())
    if seconds is None:
        raise InputError(
            f"{quote_value(value)} is not a duration; give a unit, as in 90s, 10m, 2h or 1:30:00"
        )
    if not 0 <= seconds <= limits.DURATION_SECONDS:
        raise InputError(f"{quote_value(value)} is not from 0 to {format_duration(limits.DURATION_SECONDS)}")
    return float(seconds)


def _parse_duration_text(text: str) -> float | None:
    if text == "0":
        return 0
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    components = _AMOUNT_WITH_UNIT.findall(text)
    if (
        not components
        or _AMOUNT_WITH_UNIT.sub("", text)
        or any(unit not in _SECONDS_PER_UNIT for _, unit in components)
    ):
        return None
    return sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in components)


def parse_time(value: object, after: float | None = None) -> float:
    """Return epoch seconds for a date and time (local unless it has a zone), `+2h` or a time of day.

    A time of day means its first occurrence after the timestamp `after`, which defaults to now.
    """
    if isinstance(value, timedelta):
        return time.time() + parse_duration(value)
    if isinstance(value, int | float) and 1e9 <= value < 1e11:
        return float(value)
    text = value.isoformat() if isinstance(value, date | time_of_day) else str(value).strip()
    if text == "now":
        return time.time()
    if text.startswith(("+", "now+")):
        return time.time() + parse_duration(text.partition("+")[2])
    try:
        if re.match(r"[0-9]{1,2}:", text):
            clock = time_of_day.fromisoformat(text if text[2:3] == ":" else "0" + text)
            after = time.time() if after is None else after
            timestamp = datetime.combine(datetime.fromtimestamp(after, clock.tzinfo).date(), clock)
            return (timestamp if timestamp.timestamp() > after else timestamp + timedelta(days=1)).timestamp()
        return datetime.fromisoformat(text.upper()).timestamp()
    except ValueError, OverflowError:
        raise InputError(
            f"{quote_value(value)} is not a time; write 22:00, +2h or 2030-01-31T22:00"
        ) from None


def format_size(size: float) -> str:
    """Format `size` in bytes to about three significant digits: `1.5G`."""
    power = 0
    while size >= 1023.5 and power < len(_PREFIXES) - 1:
        size, power = size / 1024, power + 1
    return f"{size:.{0 if size >= 100 else 1}f}".removesuffix(".0") + _PREFIXES[power]


def format_duration(seconds: float) -> str:
    """Format `seconds` in its two largest units: `1h30m`."""
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    return "".join(f"{count}{unit}" for count, unit in _split_into_units(round(seconds))[:2] if count)


def format_exact_size(size: int) -> str:
    """Format `size` so that `parse_size` returns the same number."""
    power = max(power for power in range(len(_PREFIXES)) if size % 1024**power == 0) if size else 0
    return f"{size // 1024**power}{_PREFIXES[power]}"


def format_exact_duration(seconds: float) -> str:
    """Format `seconds` so that `parse_duration` returns the same number, to the microsecond."""
    if seconds % 1 or not seconds:
        return f"{seconds:.6f}".rstrip("0").rstrip(".") + "s"
    return "".join(f"{count}{unit}" for count, unit in _split_into_units(int(seconds)) if count)


def _split_into_units(seconds: int) -> list[tuple[int, str]]:
    """Return (count, unit) pairs for days, hours, minutes and seconds, without leading zero counts."""
    parts: list[tuple[int, str]] = []
    for unit in "dhms":
        count, seconds = divmod(seconds, int(_SECONDS_PER_UNIT[unit]))
        if count or parts:
            parts.append((count, unit))
    return parts
