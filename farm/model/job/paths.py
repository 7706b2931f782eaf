"""Validate a job's input and output paths, and find the output files that only one task writes to."""

import os
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import combinations
from os.path import realpath

from farm.errors import InputError
from farm.model import limits
from farm.model.command.descriptor_paths import resolve_descriptor
from farm.model.command.launch import Launch
from farm.model.command.placeholders import Placeholder, Segment, get_placeholders
from farm.model.sweep.axes import NumberAxis
from farm.model.sweep.parameters import BUILT_IN_NAMES
from farm.model.sweep.product import Sweep
from farm.model.values import count_bytes, quote_value

_FILE_NAME_BYTES = 255
_SAMPLE_SIZE = 50
_MARKER = "\0"


def get_constant_directory(directory: str | None, origin: str) -> str:
    """Return the tasks' working directory, or `origin` if it is unset or contains a placeholder."""
    return origin if directory is None or "{" in directory else os.path.join(origin, directory)


def check_inputs(launch: Launch) -> None:
    """Reject a working directory or stdin file that has no placeholder and does not exist."""
    if launch.directory is not None:
        if get_placeholders(launch.split_path(launch.directory)):
            return
        if not os.path.isdir(directory := launch.compile_directory(launch.directory)({})):
            raise InputError(f"--cwd: there is no directory {directory}; make it, or correct the path")
    resolve_path = launch.compile_file_path(launch.stdin)
    if resolve_path and launch.stdin and not get_placeholders(launch.split_path(launch.stdin)):
        path = resolve_path({})
        if not os.path.exists(path) or os.path.isdir(path):
            raise InputError(f"--stdin: there is no file {path}; correct the path")


def assign_output_ownership(steps: Sequence[tuple[Launch, Sweep, bool]]) -> None:
    """Record in each launch which tasks have an output file that no other task of the job writes to.

    Each item of `steps` is a launch, its sweep, and the value of `--append`.
    """
    outputs = [
        _OutputPaths(launch, sweep, stream, path, append)
        for launch, sweep, append in steps
        for stream, path in (("stdout", launch.stdout), ("stderr", launch.stderr))
        if path is not None
    ]
    for output in outputs:
        output.check()
        output.find_own_collisions()
    for a, b in combinations(outputs, 2):
        if not (a.all_shared and b.all_shared) and a.may_collide(b):
            if a.hashes is None or b.hashes is None:
                a.all_shared = b.all_shared = True
            else:
                common = a.hash_set & b.hash_set
                a.collisions |= common
                b.collisions |= common
    for output in outputs:
        output.update_launch()


def _is_device(path: str) -> bool:
    return path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/")


class _OutputPaths:
    """The output paths of one stream of one step, for all of its tasks."""

    def __init__(self, launch: Launch, sweep: Sweep, stream: str, path: str, append: bool) -> None:
        self.launch, self.sweep, self.stream, self.path = launch, sweep, stream, path
        self.all_shared = append
        self.collisions: set[int] = set()
        """The hashes of the paths that are not exclusive to one task."""
        segments: list[Segment] = launch.split_path(path)
        if not os.path.isabs(path):
            directory = launch.split_path(launch.directory or ".")
            segments = [*directory, "/", *segments]
            if not os.path.isabs(launch.directory or "."):
                segments = [launch.origin, "/", *segments]
        self.placeholders = get_placeholders(segments)
        self.pattern = os.path.normpath(
            "".join(segment if isinstance(segment, str) else _MARKER for segment in segments)
        )
        # An integer is never empty and has no slash, so it cannot change the directory structure of a path.
        self.has_only_integers = self.pattern.count(_MARKER) == len(self.placeholders) and all(
            map(self._is_integer, self.placeholders)
        )

    def _is_integer(self, placeholder: Placeholder) -> bool:
        if placeholder.parts or placeholder.name in BUILT_IN_NAMES:
            return not placeholder.parts
        axis = self.sweep.get_axis(placeholder.name)
        return isinstance(axis, NumberAxis) and axis.scale == 0

    def _iter_paths(self, ordinals: Sequence[int]) -> Iterator[str]:
        resolve_path = self.launch.compile_file_path(self.path)
        assert resolve_path is not None
        for index, values in map(self.sweep.get_point, ordinals):
            values["index"], values["job"] = str(index), "0"
            path = resolve_path(values)
            names = path.split("/")
            if names[-1] in ("", ".", "..") or (
                len(path) > 60 and max(map(count_bytes, names)) > _FILE_NAME_BYTES
            ):
                raise InputError(
                    f"--{self.stream}: task {index} would write to {quote_value(path)}, "
                    "which cannot name a file; end the path in a short name, such as {index}.txt"
                )
            yield os.path.normpath(path)

    def check(self) -> None:
        """Reject a path that cannot be an output file. Only the first task's path is checked."""
        first = next(self._iter_paths([0]))
        if os.path.isdir(first) and not self.placeholders:
            raise InputError(
                f"--{self.stream}: {first} is a directory; name a file in it, such as {{index}}.txt"
            )
        if (descriptor := resolve_descriptor(first)) not in (None, 1, 2):
            raise InputError(
                f"--{self.stream}: {first} is file descriptor {descriptor} of the submitting process, "
                "which a task cannot write to; name a file, or redirect the output of `farm run`"
            )
        self.all_shared |= descriptor is not None and not self.placeholders
        if self.launch.stdin is not None:
            self._check_against_stdin(self.launch.stdin)

    def _check_against_stdin(self, stdin: str) -> None:
        """Reject an output path that is also the task's `stdin`. Only a sample of tasks is checked."""
        for point in map(self.sweep.get_point, self.sweep.sample_evenly(_SAMPLE_SIZE)):
            source, target = (
                realpath(self.launch.resolve_path(path, 0, *point)) for path in (stdin, self.path)
            )
            if source == target and not _is_device(source):
                raise InputError(
                    f"{source} is both input and output, and would be truncated; write to another file"
                )

    @cached_property
    def hashes(self) -> Sequence[int] | None:
        """Each task's path hash, or None above the limit. A hash collision only makes tasks append."""
        count = len(self.sweep) if any(placeholder.name != "job" for placeholder in self.placeholders) else 1
        if count > limits.COMPARED_PATHS:
            return None
        hashes, resolve_directory = array("q"), cache(realpath)
        for path in self._iter_paths(range(count)):
            directory, _, name = path.rpartition("/")
            hashes.append(hash((resolve_directory(directory or "/"), name)))
            if _is_device(path):
                self.collisions.add(hashes[-1])
        return hashes

    @cached_property
    def hash_set(self) -> set[int]:
        return set(self.hashes or ())

    def find_own_collisions(self) -> None:
        """Find the paths that several tasks of this step write to."""
        if self.all_shared or not self._varies_by_task():
            self.all_shared = True
        elif not self.has_only_integers or re.search(f"{_MARKER}[0-9]*{_MARKER}", self.pattern):
            if self.hashes is None:
                self.all_shared = True
            elif len(self.hash_set) < len(self.hashes):
                self.collisions.update(key for key, count in Counter(self.hashes).items() if count > 1)

    def update_launch(self) -> None:
        """Set the launch's `own_*` and `shared_*` fields for this stream."""
        hashes = self.hashes if self.collisions and not self.all_shared else None
        shared = tuple(ordinal for ordinal, key in enumerate(hashes or ()) if key in self.collisions)
        own = not self.all_shared and len(shared) < len(self.sweep)
        setattr(self.launch, "own_" + self.stream, own)
        setattr(self.launch, "shared_" + self.stream, shared if own else ())

    def _varies_by_task(self) -> bool:
        """Return False if the path is a device or omits a dimension of the sweep."""
        if _is_device(self.pattern):
            return False
        sweep, used = self.sweep, {placeholder.name for placeholder in self.placeholders}
        index_is_unique = "index" in used and sweep.array is None
        if not index_is_unique:
            if sweep.array is not None and len(sweep.array) > 1 and "index" not in used:
                return False
            if any(axis.count > 1 and used.isdisjoint(axis.names) for axis in sweep.axes):
                return False
        return True

    def may_collide(self, other: _OutputPaths) -> bool:
        """Return False if the constant prefix or suffix proves that no path is also one of `other`."""
        a, b = (output.pattern.rpartition(_MARKER)[2].rpartition("/")[2] for output in (self, other))
        if not (a.endswith(b) or b.endswith(a)):
            return False
        if self.has_only_integers and other.has_only_integers:
            a, b = (output.pattern.partition(_MARKER)[0] for output in (self, other))
            if not (a.startswith(b) or b.startswith(a)):
                return False
        return True
