"""The copy of a submitted script that tasks run.

Interpreters find modules and data relative to the script's path, so the copy is a hidden file in the
directory of the original. It exists only during a claim.
"""

from contextlib import suppress
from pathlib import Path

_PREFIX = ".farm-"
_PRIVATE_NAME = "script"
_LINK_PREFIX = "script-link-"
_NAME_LENGTH = 60


def install_script(content: bytes, original: str | None, runner_directory: Path) -> str:
    """Write the script for one claim and return its path. `original` is the path that was submitted."""
    if original and _is_ordinary_path(original):
        with suppress(OSError):
            return _copy_beside(content, Path(original), runner_directory)
        remove_script(runner_directory)
        # The directory is read-only or full. The original is as good as a copy while it is unchanged.
        with suppress(OSError):
            path = Path(original)
            if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
                return original
    private_copy = runner_directory / _PRIVATE_NAME
    private_copy.write_bytes(content)
    return str(private_copy)


def remove_script(runner_directory: Path) -> None:
    """Delete the copies and links that `install_script` created. The runner may be dead."""
    with suppress(OSError):
        (runner_directory / _PRIVATE_NAME).unlink()
    for link in list(runner_directory.glob(f"{_LINK_PREFIX}*")):
        with suppress(OSError):
            link.readlink().unlink()
        with suppress(OSError):
            link.unlink()


def _is_ordinary_path(path: str) -> bool:
    """Return False for paths such as /dev/stdin, which mean something else in each process."""
    return path.startswith("/dev/shm/") or not path.startswith(("/dev/", "/proc/"))


def _copy_beside(content: bytes, original: Path, runner_directory: Path) -> str:
    name = f"{_PREFIX}{runner_directory.name}-{original.name[-_NAME_LENGTH:]}"
    copy = original.with_name(name)
    # `dirname "$0"` gives the directory of a symbolic link, and Python imports from that of its target.
    target = original.resolve().with_name(name)
    (runner_directory / f"{_LINK_PREFIX}target").symlink_to(target)
    with open(target, "xb") as file:
        file.write(content)
    if not copy.exists():
        (runner_directory / f"{_LINK_PREFIX}alias").symlink_to(copy)
        copy.symlink_to(target)
    return str(copy)
