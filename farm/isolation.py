"""Keep a job's Python settings out of farm's interpreter, and that interpreter's changes out of the job.

The `farm` command calls this before it imports anything that PYTHONPATH could replace, so it imports only
modules that are built into the interpreter.
"""

import os
import sys

SHIM_MARKER = "# Written by `farm shims`."
"""The line that distinguishes a shim from a real scheduler's command."""

_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def undo_locale_coercion(variables: dict[str, str]) -> dict[str, str]:
    """Return `variables` without the LC_CTYPE that Python sets when it starts in the C locale (PEP 538)."""
    if variables.get("LC_CTYPE") not in _COERCED_LOCALES or sys.platform != "linux":
        return variables
    with open("/proc/self/environ", "rb") as file:
        initial = dict(entry.partition("=")[::2] for entry in os.fsdecode(file.read()).split("\0"))
    others = {name: value for name, value in variables.items() if name != "LC_CTYPE"}
    return others | ({"LC_CTYPE": initial["LC_CTYPE"]} if "LC_CTYPE" in initial else {})


def _get_python_path() -> list[str]:
    """Return the entries that PYTHONPATH has put on `sys.path`."""
    value = "" if sys.flags.ignore_environment else os.environ.get("PYTHONPATH", "")
    return [os.path.abspath(entry) for entry in value.split(os.pathsep)] if value else []


def get_installation_path() -> list[str]:
    """Return the entries of PYTHONPATH that farm needs, which are none unless it was imported from one.

    Spack, Nix and `pip install --target` install through PYTHONPATH. Those entries hold package metadata,
    which a directory of the user's own modules does not.
    """
    entries = _get_python_path()
    if _PACKAGE_PARENT not in entries:
        return []
    return [
        _PACKAGE_PARENT,
        *(entry for entry in entries if entry != _PACKAGE_PARENT and _has_packages(entry)),
    ]


def _has_packages(directory: str) -> bool:
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(directory))
    except OSError:
        return False


def get_python_flags() -> str:
    """Return the interpreter flags, as one word, with which this installation imports no module of a job."""
    return "-P" + "s" * bool(sys.flags.no_user_site) + "E" * (not get_installation_path())


def isolate_imports(arguments: list[str]) -> None:
    """Stop PYTHONPATH from reaching farm's imports. This may execute `farm ARGUMENTS` again."""
    entries = _get_python_path()
    if not entries:
        return
    if installed := get_installation_path():
        sys.path[:] = [entry for entry in sys.path if entry in installed or entry not in entries]
        return
    # A new interpreter also drops what .pth files have imported from PYTHONPATH.
    command = [sys.executable, get_python_flags(), "-m", "farm", *arguments]
    os.execve(sys.executable, command, undo_locale_coercion(dict(os.environ)))
