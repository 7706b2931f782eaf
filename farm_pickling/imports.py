"""Find the imports that a function needs on the node: lazy ones, and submodules used as attributes."""

import sys
from collections.abc import Collection, Iterator
from types import LazyImportType, ModuleType


def format_lazy_import(variable: str, proxy: LazyImportType) -> str:
    """Return a statement that binds `variable` to the same import as `proxy`, without importing it."""
    target = repr(proxy).split("'")[1]  # The repr is the only public access to the imported name.
    package, _, name = target.rpartition(".")
    if not package:
        return f"lazy import {name} as {variable}"
    # `import a.b` and `from a import b` have the same repr, but only the first binds `a`.
    if variable == package.partition(".")[0] != name:
        return f"lazy import {target}"
    return f"lazy from {package} import {name} as {variable}"


def find_imported_submodules(module: ModuleType, attribute_names: Collection[str]) -> Iterator[ModuleType]:
    """Yield the imported submodules of `module` that a chain of `attribute_names` can reach."""
    prefixes = [module.__name__]
    while prefixes:
        prefix = prefixes.pop()
        for name in attribute_names:
            if isinstance(submodule := sys.modules.get(f"{prefix}.{name}"), ModuleType):
                prefixes.append(f"{prefix}.{name}")
                yield submodule


def find_lazy_submodules(package: str, attribute_names: Collection[str]) -> Iterator[str]:
    """Yield the names of the pending lazy imports below `package` that `attribute_names` can reach."""
    prefix = f"{package}."
    for target in sorted(name for name in list(sys.lazy_modules) if name.startswith(prefix)):
        if all(name in attribute_names for name in target.removeprefix(prefix).split(".")):
            yield target
