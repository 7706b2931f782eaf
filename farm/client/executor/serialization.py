"""Pickle calls, and unpickle their results and exceptions."""

import io
import sys
from dataclasses import dataclass
from pkgutil import resolve_name
from traceback import clear_frames
from typing import Any
from weakref import WeakValueDictionary

from farm.errors import InputError
from farm.model.calls import CallError
from farm.model.digests import compute_digest
from farm.model.limits import CALL_BYTES
from farm_pickling import Pickler, ResultUnpickler

_DEFAULT_GENERATORS = {"Random": ("random", "_inst"), "RandomState": ("numpy.random.mtrand", "_rand")}
"""The module and attribute of each library's default random generator, by the name of its class."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a call raised. Its text is the traceback on the node."""


class _CallPickler(Pickler):
    """Pickles a library's default random generator by name.

    `random.gauss` and `numpy.random.rand` are methods of such a generator, and SciPy's distributions refer to
    one. If it were copied, every call would draw the same numbers.
    """

    def reducer_override(self, value: Any) -> Any:
        if location := _DEFAULT_GENERATORS.get(type(value).__name__):
            module, name = location
            if value is getattr(sys.modules.get(module), name, None):
                return resolve_name, (f"{module}:{name}",)
        return super().reducer_override(value)


def dump_value(
    value: object, description: str, previous: _CallPickler | None = None
) -> tuple[bytes, _CallPickler]:
    """Return the pickle of `value` and its pickler. Raise InputError if it exceeds `CALL_BYTES`.

    With `previous`, the pickle refers to that pickler's objects and globals, and needs the same unpickler.
    """
    try:
        return _dump_within_limit(value, description, previous)
    except Exception as error:
        # A future keeps its exception, whose frames would keep the pickle in memory.
        clear_frames(error.__traceback__)
        raise


def _dump_within_limit(
    value: object, description: str, previous: _CallPickler | None
) -> tuple[bytes, _CallPickler]:
    with io.BytesIO() as file:
        pickler = _CallPickler(file, previous)
        pickler.dump(value)
        pickled = file.getvalue()
    if (size := len(pickled)) > CALL_BYTES:
        raise InputError(
            f"pickling {description} gives {size:,} bytes, and the limit is {CALL_BYTES:,}:"
            " put the data in a file and pass its path"
        )
    return pickled, pickler


@dataclass(frozen=True, slots=True, weakref_slot=True)
class PickledFunction:
    """A pickled function. All pending calls of the function share one instance."""

    digest: str
    content: bytes


_functions: WeakValueDictionary[str, PickledFunction] = WeakValueDictionary()


def dump_function(function: object) -> tuple[PickledFunction, _CallPickler]:
    """Return the pickled `function`, and the pickler to pass as `previous` for its arguments."""
    content, pickler = dump_value(function, "the function")
    digest = compute_digest(content)
    return _functions.get(digest) or _functions.setdefault(digest, PickledFunction(digest, content)), pickler


def load_result(pickled: bytes, job_id: int, index: int) -> tuple[Any, BaseException | None]:
    """Return a call's return value and None, or None and the exception that it raised."""
    try:
        value, traceback = ResultUnpickler(io.BytesIO(pickled)).load()
    except BaseException as cause:
        error = CallError(
            f"the result or exception of call {job_id}.{index} cannot be unpickled here: {cause!r};"
            f" `farm logs {job_id}.{index} --stderr` shows the traceback, if there is one"
        )
        error.__cause__ = cause
        return None, error
    if traceback is None:
        return value, None
    # An exception may unpickle as another type, and its class may be frozen.
    exception = (
        value if isinstance(value, BaseException) else CallError(f"call {job_id}.{index} raised {value!r}")
    )
    object.__setattr__(
        exception, "__cause__", RemoteTraceback(f"in call {job_id}.{index}\n{traceback.rstrip()}")
    )
    return None, exception
