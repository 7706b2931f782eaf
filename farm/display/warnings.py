"""Print warnings to stderr, with passwords masked."""

import re
import sys
from contextlib import suppress

from farm.display.text import escape_control_characters

_PASSWORD = r"(://[^\s/:@]*:)\S*(?=@)|([?&]password=)[^\s&]*"


def mask_password(text: str) -> str:
    """Mask the password of any URL in `text`."""
    return re.sub(_PASSWORD, r"\1\2***", text)


def print_warning(message: str) -> None:
    """Print `message` to stderr with the `farm:` prefix."""
    lines = map(escape_control_characters, mask_password(message).split("\n"))
    # The write fails if the terminal has hung up or the pipe is closed.
    with suppress(OSError):
        print("farm:", "\n".join(lines), file=sys.stderr, flush=True)
