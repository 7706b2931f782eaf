"""Write owner-only files atomically, so that a crash never leaves partial content."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def write_atomically(target: Path, chunks: Iterable[bytes], *, replace: bool) -> int:
    """Write `chunks` to a temporary file, sync it and rename it to `target`. Return the size in bytes.

    Raise FileExistsError if `target` exists and `replace` is False.
    """
    temporary_file = target.with_name(f".{os.urandom(6).hex()}.part")
    try:
        with open(temporary_file, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            size = sum(map(file.write, chunks))
            file.flush()
            os.fsync(file.fileno())
        if not replace:
            # rename() overwrites and link() is not always supported, so create the name exclusively first.
            target.touch(0o600, exist_ok=False)
        temporary_file.replace(target)
    finally:
        with suppress(OSError):
            temporary_file.unlink()
    directory = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
    return size
