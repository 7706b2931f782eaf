"""Recognize paths such as /dev/stdout, whose meaning depends on the process that opens them."""

import os
import re

_DESCRIPTOR_PATH = re.compile(r"/(?:dev|proc/(?:self|thread-self))/fd/([0-9]+)")
_STANDARD_STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_MAX_SYMLINKS = 40


def resolve_descriptor(path: str) -> int | None:
    """Return the file descriptor that the absolute `path` denotes, directly or through symlinks, or None."""
    for _ in range(_MAX_SYMLINKS):
        normalized = "/" + os.path.normpath(path).lstrip("/")
        if normalized in _STANDARD_STREAMS:
            return _STANDARD_STREAMS[normalized]
        if match := _DESCRIPTOR_PATH.fullmatch(normalized):
            return int(match[1])
        try:
            path = os.path.join(os.path.dirname(path), os.readlink(path))
        except OSError:
            break
    return None
