"""Pickle functions by value.

cloudpickle's reducer evaluates deferred annotations, fails on lazy imports, drops type parameters and the
file name, and gives each closure its own copy of a shared variable.
"""

import builtins
import dis
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary
lazy import annotationlib

from farm_pickling.identity import Reduction
from farm_pickling.imports import find_imported_submodules, find_lazy_submodules, format_lazy_import

GLOBALS_ID = "__farm_globals__"
"""The key that identifies a copy of a module's globals. `__name__` may be missing or shared."""

type Namespace = dict[str, Any]
type FunctionState = tuple[Namespace, Namespace, Namespace, dict[int, Any], list[ModuleType], dict[str, str]]

_GLOBAL_OPERATIONS = {
    "LOAD_GLOBAL",
    "STORE_GLOBAL",
    "DELETE_GLOBAL",
    "LOAD_NAME",
    "LOAD_FROM_DICT_OR_GLOBALS",
}
_MODULE_ATTRIBUTES = ("__package__", "__name__", "__path__", "__file__")
_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__type_params__"),
)
_CLASS_NAMESPACE = "__classdict__"
_ANNOTATION_FORMAT_STRING = 4
_names_by_code: WeakKeyDictionary[CodeType, tuple[Namespace, Namespace]] = WeakKeyDictionary()


def _find_names(code: CodeType) -> tuple[Namespace, Namespace]:
    """Return the global names and all names in `code` and its nested code, each as an ordered set."""
    if (names := _names_by_code.get(code)) is None:
        instructions = dis.get_instructions(code)
        global_names = {each.argval: None for each in instructions if each.opname in _GLOBAL_OPERATIONS}
        all_names = dict.fromkeys(code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                nested_global_names, nested_names = _find_names(constant)
                global_names |= nested_global_names
                all_names |= nested_names
        names = _names_by_code[code] = global_names, all_names
    return names


def _collect_globals(function: FunctionType) -> tuple[Namespace, dict[str, str]]:
    """Return the globals that `function` uses, and a statement for each import that stays lazy.

    A lazy import is resolved here, so that the call gets the same value whether or not the submitter has used
    it yet. It stays lazy if only annotations use it, or if it fails here: the node may have the module.
    """
    values, statements = {}, {}
    for name in _find_names(function.__code__)[0]:
        if name not in function.__globals__:
            continue
        value = function.__globals__[name]
        if type(value) is LazyImportType and function.__code__.co_name != "__annotate__":
            with suppress(ImportError):
                value = value.resolve()
        if type(value) is LazyImportType:
            statements[name] = format_lazy_import(name, value)
        else:
            values[name] = value
    return values, statements


def _collect_closure(function: FunctionType) -> dict[int, Any]:
    """Return the contents of the cells of `function` that are not empty, by index."""
    code, contents = function.__code__, {}
    for index, cell in enumerate(function.__closure__ or ()):
        try:
            value = cell.cell_contents
        except ValueError:
            continue
        if code.co_freevars[index] == _CLASS_NAMESPACE:
            # An annotation scope sees its whole class, which has entries that cannot be pickled.
            value = {
                name: value[name] for name in (*_find_names(code)[1], *code.co_freevars) if name in value
            }
        contents[index] = value
    return contents


def return_annotations(annotations: Namespace, format: int) -> Namespace:
    """Act as the `__annotate__` of an object whose `annotations` were evaluated before pickling."""
    if format == _ANNOTATION_FORMAT_STRING:
        return annotationlib.annotations_to_string(annotations)
    return dict(annotations)


def capture_annotations(owner: Any) -> Any:
    """Return the `__annotate__` to pickle for `owner`, a function or class that has one.

    Values are preferred, since a decorator may have changed them in place and they need no globals.
    Annotations stay deferred if evaluating them fails or would trigger a lazy import.
    """
    annotate = owner.__annotate__
    if isinstance(annotate, FunctionType) and any(
        type(annotate.__globals__.get(name)) is LazyImportType for name in _find_names(annotate.__code__)[0]
    ):
        return annotate
    try:
        return partial(return_annotations, owner.__annotations__)
    except Exception:
        return annotate


class FunctionReducer:
    """Reduces the functions of one pickle, preserving which of them share globals or a cell."""

    def __init__(self, previous: FunctionReducer | None = None) -> None:
        # By the id of an original: the original, which keeps the id in use, and its empty replacement.
        self._replacements: dict[int, tuple[object, Any]] = dict(previous._replacements) if previous else {}

    def _register_replacement(self, original: object, replacement: object) -> Any:
        return self._replacements.setdefault(id(original), (original, replacement))[1]

    def reduce(self, function: FunctionType) -> Reduction:
        """Return the reduction of `function`. Whatever may refer back to it is in the state."""
        code, module_globals = function.__code__, function.__globals__
        namespace = {name: module_globals[name] for name in _MODULE_ATTRIBUTES if name in module_globals}
        namespace = self._register_replacement(module_globals, namespace | {GLOBALS_ID: id(module_globals)})
        cells = tuple(
            CellType() if name == _CLASS_NAMESPACE else self._register_replacement(cell, CellType())
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        )
        values, statements = _collect_globals(function)
        closure = _collect_closure(function)
        submodules = _collect_submodules([*values.values(), *closure.values()], code, statements)
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        if function.__annotate__:
            attributes["__annotate__"] = capture_annotations(function)
        elif function.__annotations__:
            attributes["__annotations__"] = function.__annotations__
        state = attributes, vars(function), values, closure, submodules, statements
        return build_function, (code, namespace, cells), state, None, None, restore_function


def _collect_submodules(
    values: Collection[object], code: CodeType, statements: dict[str, str]
) -> list[ModuleType]:
    """Return the imported submodules that `code` reaches through `values`. Add lazy ones to `statements`."""
    names = _find_names(code)[1]
    modules = [value for value in values if issubclass(type(value), ModuleType)]
    packages: list[Any] = [module for module in modules if vars(module).get("__package__")]
    for package_name in [*statements, *(package.__name__ for package in packages)]:
        for target in find_lazy_submodules(package_name, names):
            # The target of a lazy `from` import may be an attribute, which `import` would reject.
            statements[target] = "lazy from {0} import {2}".format(*target.rpartition("."))
    return [submodule for package in packages for submodule in find_imported_submodules(package, names)]


def build_function(code: CodeType, namespace: Namespace, cells: tuple[CellType, ...]) -> FunctionType:
    """Create a function whose globals and cells `restore_function` fills."""
    namespace["__builtins__"] = vars(builtins)
    return FunctionType(code, namespace, closure=cells)


def restore_function(function: FunctionType, state: FunctionState) -> None:
    """Apply `state`. Its submodules need no action, since unpickling them has imported them."""
    attributes, instance_dict, values, closure, _, statements = state
    namespace = function.__globals__
    namespace.update(values)
    for name, statement in statements.items():
        if name not in namespace:
            # A dotted name only registers a submodule with the import system, and must bind no global.
            exec(statement, {} if "." in name else namespace)
    for index, cell in enumerate(function.__closure__ or ()):
        if index in closure:
            cell.cell_contents = closure[index]
    for name, value in attributes.items():
        setattr(function, name, value)
    if instance_dict:
        vars(function).update(instance_dict)
