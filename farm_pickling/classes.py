"""Pickle classes by value, by wrapping cloudpickle's reduction.

This is the only module that depends on cloudpickle's internals: the fourth argument of its reduction of a
class is the initial class namespace.
"""

from collections.abc import Callable
from enum import Enum
from typing import Any

from farm_pickling.functions import capture_annotations
from farm_pickling.identity import Reduction, find_object, get_token, register_object

type ClassState = tuple[dict[str, Any], Callable[[type, object], object], object]


def extend_class_reduction(cls: type, reduction: Reduction) -> Reduction:
    """Add what cloudpickle's `reduction` of `cls` loses: annotations, the qualified name and slots."""
    factory, arguments, state, _, _, set_state = reduction
    # Without slots, instances would return with a `__dict__`, which the original class cannot take.
    # NamedTuple rejects `__slots__`.
    if not (cls.__dictoffset__ or issubclass(cls, tuple | Enum)):
        arguments[3]["__slots__"] = vars(cls).get("__slots__", ())
    attributes: dict[str, Any] = {"__qualname__": cls.__qualname__}
    if getattr(cls, "__annotate__", None):
        attributes["__annotate__"] = capture_annotations(cls)
    class_state = attributes, set_state, state
    return build_class, (get_token(cls), factory, arguments), class_state, None, None, restore_class


def build_class(token: str, factory: Callable[..., type], arguments: tuple[Any, ...]) -> Any:
    """Return the class that has `token`, creating an empty one if this process has none."""
    known = find_object(token)
    return register_object(token, factory(*arguments)) if known is None else known


def restore_class(cls: type, state: ClassState) -> None:
    """Apply `state`. `__annotate__` comes first, since setting it clears the cached annotations."""
    attributes, set_state, cloudpickle_state = state
    for name, value in attributes.items():
        setattr(cls, name, value)
    set_state(cls, cloudpickle_state)
