"""Find the modules that a Python script imports from its own directory, without executing it."""

import os
import re
from collections.abc import Iterator

_IMPORT = re.compile(
    r"^[ \t]*(?:lazy[ \t]+)?(?:from[ \t]+(\.*+)([\w.]*+)[ \t]+)?import[ \t]+(\([^()]*\)|[\w., \t]*)",
    re.MULTILINE,
)


def find_imported_files(source: str, directory: str, import_root: str) -> Iterator[str]:
    """Yield the files below `import_root` that `source`, the text of a module in `directory`, imports."""
    for dots, module, names in _IMPORT.findall(source):
        base = os.path.normpath(os.path.join(directory, *[".."] * (len(dots) - 1))) if dots else import_root
        for name in re.findall(r"[\w.]+", names) or [""]:
            path = base
            for part in filter(None, f"{module}.{name}".split(".")):
                path = os.path.join(path, part)
                yield from filter(os.path.isfile, (f"{path}.py", f"{path}/__init__.py"))
