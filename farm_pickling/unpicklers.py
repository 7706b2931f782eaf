"""Unpicklers that do not overwrite the classes and globals that their process already has."""

import pickle
from collections.abc import Iterable
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import IO, Any

from farm_pickling import classes, functions
from farm_pickling.functions import GLOBALS_ID, FunctionState, Namespace
from farm_pickling.identity import find_object


def _restore_class_unless(protected: list[type], cls: type, state: classes.ClassState) -> None:
    if cls not in protected:
        classes.restore_class(cls, state)


def _build_class_noting(existing: list[type], built: set[str], token: str, *definition: Any) -> Any:
    """Call `build_class`, and append the class to `existing` if it predates the current pickle."""
    if (known := find_object(token)) is None:
        built.add(token)
    elif token not in built:
        existing.append(known)
    return classes.build_class(token, *definition)


class ResultUnpickler(pickle.Unpickler):
    """Loads a result, and leaves unchanged the classes that this process already has.

    A class of a script or a notebook returns by value with each instance. Applying that copy would revert the
    attributes of the original and detach its methods from their globals.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        existing: list[type] = []
        self._overrides = {
            "build_class": partial(_build_class_noting, existing, set()),
            "restore_class": partial(_restore_class_unless, existing),
        }

    def find_class(self, module: str, name: str) -> Any:
        if module == classes.__name__ and name in self._overrides:
            return self._overrides[name]
        return super().find_class(module, name)


class InitializerState:
    """The classes and globals that were loaded with the initializer, which calls must not reset."""

    def __init__(self, loaded_objects: Iterable[Any]) -> None:
        objects = list(loaded_objects)
        self._namespaces = {
            each[GLOBALS_ID]: each for each in objects if type(each) is dict and GLOBALS_ID in each
        }
        self._names = {key: set(namespace) for key, namespace in self._namespaces.items()}
        protected = [each for each in objects if isinstance(each, type)]
        self.overrides: dict[tuple[str, str], Any] = {
            (functions.__name__, "build_function"): self._build_function,
            (functions.__name__, "restore_function"): self._restore_function,
            (classes.__name__, "restore_class"): partial(_restore_class_unless, protected),
        }

    def _build_function(
        self, code: CodeType, namespace: Namespace, cells: tuple[CellType, ...]
    ) -> FunctionType:
        return functions.build_function(code, self._namespaces.get(namespace[GLOBALS_ID], namespace), cells)

    def _restore_function(self, function: FunctionType, state: FunctionState) -> None:
        _, _, values, *_ = state
        for name in values.keys() & self._names.get(function.__globals__[GLOBALS_ID], set()):
            del values[name]
        functions.restore_function(function, state)


class CallUnpickler(pickle.Unpickler):
    """Loads a call into the state that the initializer has left."""

    def __init__(self, file: IO[bytes], initializer_state: InitializerState) -> None:
        super().__init__(file)
        self._overrides = initializer_state.overrides

    def find_class(self, module: str, name: str) -> Any:
        return self._overrides.get((module, name)) or super().find_class(module, name)
