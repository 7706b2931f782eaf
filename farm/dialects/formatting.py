"""Value formats that several schedulers' listings share."""

from collections.abc import Iterable
from datetime import datetime

CTIME_FORMAT = "%a %b %e %H:%M:%S %Y"


def format_local_time(
    timestamp: datetime | None, pattern: str = "%Y-%m-%dT%H:%M:%S", unknown: str = ""
) -> str:
    """Format `timestamp` in the local time zone, or return `unknown` if it is None."""
    return timestamp.astimezone().strftime(pattern) if timestamp else unknown


def format_hms(seconds: float) -> str:
    """Format a duration as `hh:mm:ss`."""
    minutes, remainder = divmod(int(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{remainder:02}"


def replace_whitespace(text: str) -> str:
    """Replace whitespace with underscores, because programs split table rows at whitespace."""
    return "_".join(text.split())


def format_task_ranges(indices: Iterable[range]) -> str:
    """Format index ranges like `3,4,7-10:1`."""
    return ",".join(
        f"{span[0]}-{span[-1]}:{span.step}" if len(span) > 2 else ",".join(map(str, span)) for span in indices
    )
