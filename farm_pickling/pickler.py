"""The pickler: cloudpickle's, with reducers for what it loses or rejects on Python 3.15."""

import io
import marshal
from annotationlib import Format, ForwardRef
from collections.abc import Callable
from operator import getitem
from pkgutil import resolve_name
from types import CodeType, FunctionType, LazyImportType
from typing import IO, Any, ParamSpecArgs, ParamSpecKwargs

import cloudpickle

from farm_pickling import type_objects
from farm_pickling.classes import extend_class_reduction
from farm_pickling.functions import FunctionReducer
from farm_pickling.identity import Reduction, find_import_path, is_importable

_REDUCERS: dict[type, Callable[[Any], Reduction]] = {
    **dict.fromkeys(type_objects.TYPES, type_objects.reduce_type_object),
    # cloudpickle 3.1.3 replaces the file name, so tracebacks would show no source lines.
    CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
    # The reference in a dataclass field holds all the globals of its module.
    ForwardRef: lambda reference: (ForwardRef, (reference.evaluate(format=Format.STRING),)),
    # A module that is pickled by value can hold one.
    LazyImportType: lambda proxy: (getitem, ([proxy.resolve()], 0)),
    ParamSpecArgs: lambda value: (getattr, (value.__origin__, "args")),
    ParamSpecKwargs: lambda value: (getattr, (value.__origin__, "kwargs")),
}


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles by value the functions, classes and type objects that another process cannot import.

    With `previous`, the pickle refers to that pickler's objects and globals, and needs the same unpickler.
    """

    def __init__(self, file: IO[bytes], previous: Pickler | None = None) -> None:
        super().__init__(file)
        self._functions: FunctionReducer = FunctionReducer(previous._functions if previous else None)
        if previous:
            self.memo: Any = previous.memo

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return (
                NotImplemented if is_importable(value, value.__qualname__) else self._functions.reduce(value)
            )
        if reducer := _REDUCERS.get(kind):
            return reducer(value)
        if not issubclass(kind, type):
            return NotImplemented
        reduction = super().reducer_override(value)
        # Only a class that is pickled by value has a state.
        if reduction is not NotImplemented and len(reduction) > 2:
            # The annotations of a TypedDict refer to its base class, whose name is not that of its variable.
            if value.__module__ in ("typing", "typing_extensions") and (path := find_import_path(value)):
                return resolve_name, (path,)
            return extend_class_reduction(value, reduction)
        return reduction


def dumps(value: object) -> bytes:
    """Return the pickle of `value`."""
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()
