"""Identify the installed programs that a step names, as they are on the submitting host."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TypedDict
lazy from shutil import which

from farm.model.command.launch import Launch
from farm.model.limits import SCRIPT_BYTES
lazy from farm.model.command.named_paths import get_shell_script
lazy from farm.model.command.python_imports import find_imported_files

_PROGRAM_WORD = re.compile(r"(?<![\w./${+-])(?:\./[\w./+-]++|\w[\w.+-]*+)(?![/=])")
_COMMENT = re.compile(r"^\s*#.*", re.MULTILINE)
_PYTHON_SCRIPT = re.compile(r"(?<![\w./+-])[\w./+-]++(?<=\.py)")
_SHEBANG_BYTES = 256


class ProgramIdentity(TypedDict):
    """A program's file at submission. `target` is `path` with symlinks resolved."""

    path: str
    target: str
    size: int
    mtime_ns: int


type Programs = dict[str, ProgramIdentity]
"""The identity of each program, by the word that names it."""


def identify_programs(launch: Launch, environment: Mapping[str, str]) -> Programs:
    """Return the step's program, each word that PATH resolves, and the interpreters on their #! lines.

    The local modules of Python scripts are included.
    Every word is looked up, because a wrapper such as `env`, `time` or `mpirun` runs one of its arguments.
    """
    search_path = launch.env.get("PATH", environment.get("PATH", os.defpath))
    search_path = os.pathsep.join(os.path.join(launch.cwd, entry) for entry in search_path.split(os.pathsep))
    words = (*launch.interpreter, *launch.command)
    script = _COMMENT.sub("", get_shell_script(launch, launch.script)) if launch.script else ""
    text = " ".join((*words, launch.shell or "", script))
    pending = [*_PROGRAM_WORD.findall(text), *words[:1]]
    programs: Programs = {}
    visited = set()
    while pending:
        word = pending.pop()
        if word in visited or word.isdigit():
            continue
        visited.add(word)
        path = os.path.join(launch.cwd, word) if "/" in word else which(word, path=search_path)
        if path is None:
            continue
        with suppress(OSError, ValueError):
            # The node records a relative program, which an upstream step may yet build.
            if "/" not in word or os.path.isabs(word):
                programs[word] = _identify_file(path)
            pending += read_script(path, _SHEBANG_BYTES).partition("\n")[0][2:].split()
    for path in _find_python_modules(launch, text):
        with suppress(OSError):
            programs[path] = _identify_file(path)
    return programs


def _identify_file(path: str) -> ProgramIdentity:
    status, target = os.stat(path), os.path.realpath(path)
    return {"path": path, "target": target, "size": status.st_size, "mtime_ns": status.st_mtime_ns}


def _find_python_modules(launch: Launch, text: str) -> list[str]:
    """Return the local modules that the submitted script and the scripts in `text` import, transitively."""
    scripts = [os.path.join(launch.cwd, word) for word in _PYTHON_SCRIPT.findall(text)]
    if launch.script_name and "python" in " ".join(launch.interpreter):
        scripts.append(os.path.join(launch.origin, launch.script_name))
    pending = [(path, os.path.dirname(path)) for path in map(os.path.realpath, scripts)]
    modules: set[str] = set()
    while pending:
        path, import_root = pending.pop()
        source = read_script(path, SCRIPT_BYTES, require_shebang=False)
        imported = set(find_imported_files(source, os.path.dirname(path), import_root)) - modules
        modules |= imported
        pending += ((module, import_root) for module in imported)
    return sorted(modules)


def read_script(path: str, max_bytes: int, *, require_shebang: bool = True) -> str:
    """Return the first `max_bytes` of the file at `path`, or "" if it is not a readable script."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            head = file.read(max_bytes)
            if b"\0" not in head and (head.startswith(b"#!") or not require_shebang):
                return os.fsdecode(head)
    return ""
