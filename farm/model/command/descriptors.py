"""Capture input that only the submitting process can read, such as a pipe or the path that `<(...)` gives.

The content is stored with the job. Each node writes it to a file, whose path replaces the descriptor's.
"""

import os
import re
import stat
from collections.abc import Iterable, Mapping
from hashlib import sha256
lazy import fcntl

from farm.errors import InputError
from farm.model import limits
from farm.model.command.descriptor_paths import resolve_descriptor
from farm.model.units import format_size

STDIN_PATH = "/dev/stdin"
_DESCRIPTOR_PATH = re.compile(r"(?<![\w./-])/(?:dev|proc/self)/fd/([0-9]{1,9})(?![\w./-])")
_FIRST_SHELL_DESCRIPTOR = 10
"""Shells allocate descriptors for process substitution from this number upwards."""
_HINT = "save the data in a file that the nodes can read, and give its path"


def parse_descriptor(path: str) -> int | None:
    """Return the number of the descriptor that `path` names, or None for any other path."""
    if path == "-":
        return 0
    return resolve_descriptor(path) if path.startswith("/") else None


def replace_path(word: str, replacements: Mapping[str, str]) -> str:
    """Replace a path that is the whole of `word`, or that follows its last `=`."""
    prefix, equals, path = word.rpartition("=")
    return prefix + equals + replacements.get(path, path)


def refuse_descriptor_paths(texts: Iterable[str], location: str) -> None:
    """Reject the path of a process substitution in `texts`, where a node could not replace it."""
    for text in texts:
        for match in _DESCRIPTOR_PATH.finditer(text):
            descriptor = int(match[1])
            if descriptor >= _FIRST_SHELL_DESCRIPTOR and _is_pipe_or_file(descriptor):
                raise InputError(f"{match[0]} in {location} exists only in the submitting process; {_HINT}")


class CapturedInputs:
    """The descriptors that one job reads. Each is read once, however many steps use it."""

    def __init__(self) -> None:
        self.contents: dict[str, bytes] = {}
        """The content of each input by its digest."""
        self._digests: dict[int, str] = {}

    def capture_stdin(self, path: str | None) -> str | None:
        """Return the digest of the data for `--stdin`, or None if `path` names no descriptor."""
        descriptor = None if path is None else parse_descriptor(path)
        return None if descriptor is None else self._read_descriptor(descriptor, f"--stdin {path}")

    def capture_words(self, words: Iterable[str]) -> dict[str, str]:
        """Return the digest for each descriptor path in `words`.

        Descriptors 0 to 2, and those that are closed here, are the task's own and are not captured.
        """
        digests = {}
        for word in words:
            path = word.rpartition("=")[2]
            descriptor = parse_descriptor(path) or 0
            if descriptor > 2 and _is_pipe_or_file(descriptor):
                digests[path] = self._read_descriptor(descriptor, path)
        return digests

    def _read_descriptor(self, descriptor: int, label: str) -> str:
        if descriptor not in self._digests:
            try:
                if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
                    raise InputError(f"{label} is an output of the submitting process; write to a file")
                content = _read_until_eof(descriptor, label)
            except OSError as error:
                raise InputError(f"cannot read {label}: {error.strerror}; {_HINT}") from None
            self._digests[descriptor] = digest = sha256(content).hexdigest()
            self.contents[digest] = content
        return self._digests[descriptor]


def _read_until_eof(descriptor: int, label: str) -> bytes:
    # Unlike file.read, os.read raises on a non-blocking descriptor, so the data is never cut short.
    content = bytearray()
    while chunk := os.read(descriptor, 2**16):
        content += chunk
        if len(content) > limits.INPUT_BYTES:
            raise InputError(f"{label} is over {format_size(limits.INPUT_BYTES)}; {_HINT}")
    return bytes(content)


def _is_pipe_or_file(descriptor: int) -> bool:
    try:
        mode = os.fstat(descriptor).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
