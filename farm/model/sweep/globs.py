"""Match file name patterns as `glob` does, except that `**` never follows a symbolic link into a cycle."""

import glob
import os
import re
from collections.abc import Iterator

_RECURSIVE_COMPONENT = re.compile(r"(?<![^/])\*\*(?:/+\*\*)*(?:/+|\Z)")


def find_paths(pattern: str, root_directory: str) -> Iterator[str]:
    """Yield the paths that match `pattern`, which is relative to `root_directory`. Paths may repeat."""
    match = _RECURSIVE_COMPONENT.search(pattern)
    if match is None:
        yield from glob.iglob(pattern, root_dir=root_directory)
        return
    prefix, suffix = pattern[: match.start()], pattern[match.end() :]
    is_last_component = pattern.endswith("**") and not suffix
    for base in glob.iglob(prefix, root_dir=root_directory) if prefix else [""]:
        if is_last_component and base:
            yield base
        for directory in _walk_directories(base, root_directory):
            yield from find_paths(
                glob.escape(directory) + ("*" if is_last_component else suffix), root_directory
            )


def _walk_directories(base: str, root_directory: str) -> Iterator[str]:
    """Yield `base` and the directories below it that are not hidden, each with a trailing slash.

    A link closes a cycle if its target contains a directory that the walk passed through to reach it.
    """
    stack = [(base, [os.path.join(os.path.realpath(os.path.join(root_directory, base)), "")])]
    while stack:
        directory, ancestors = stack.pop()
        yield directory
        try:
            with os.scandir(ancestors[-1]) as entries:
                children = [e for e in entries if not e.name.startswith(".") and _is_directory(e)]
        except OSError:
            continue
        for child in children:
            target = os.path.join(os.path.realpath(child) if child.is_symlink() else child.path, "")
            if not any(ancestor.startswith(target) for ancestor in ancestors):
                stack.append((f"{directory}{child.name}/", [*ancestors, target]))


def _is_directory(entry: os.DirEntry[str]) -> bool:
    # DirEntry.is_dir raises ELOOP for a link to itself, but it needs no system call for other entries.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
