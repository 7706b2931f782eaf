"""Decide what is pickled by reference, and preserve the identity of what is pickled by value.

An object that is pickled by value carries a token. A process that knows the token uses its existing object,
so a class, sentinel or type alias that returns from a node is the original.
"""

import os
import sys
from collections.abc import MutableMapping
from types import ModuleType
from typing import Any, TypeAliasType
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle

type Reduction = tuple[Any, ...]

_weak_objects: MutableMapping[str, Any] = WeakValueDictionary()
_weak_tokens: MutableMapping[Any, str] = WeakKeyDictionary()
# Sentinels and type aliases do not support weak references.
_strong_objects: dict[str, Any] = {}
_strong_tokens: dict[Any, str] = {}


def _select_tables(value: object) -> tuple[MutableMapping[str, Any], MutableMapping[Any, str]]:
    if isinstance(value, sentinel | TypeAliasType):
        return _strong_objects, _strong_tokens
    return _weak_objects, _weak_tokens


def get_token(value: object) -> str:
    """Return the token of `value`, assigning one on first use."""
    objects, tokens = _select_tables(value)
    token = tokens.get(value) or tokens.setdefault(value, os.urandom(16).hex())
    objects[token] = value
    return token


def find_object(token: str) -> Any:
    """Return the object that has `token` in this process, or None."""
    return _weak_objects.get(token, _strong_objects.get(token))


def register_object(token: str, value: object) -> Any:
    """Give `value` the `token` and return it. If the token is in use, return the existing object instead."""
    objects, tokens = _select_tables(value)
    value = objects.setdefault(token, value)
    tokens[value] = token
    return value


def find_importable_module(value: object) -> ModuleType | None:
    """Return the module that defines `value`, unless it is `__main__` or registered for pickling by value."""
    name = getattr(value, "__module__", None)
    if not isinstance(name, str) or name == "__main__":
        return None
    if any(f"{name}.".startswith(f"{package}.") for package in cloudpickle.list_registry_pickle_by_value()):
        return None
    return sys.modules.get(name)


def is_importable(value: object, qualified_name: str) -> bool:
    """Return True if another process can import `value` as `qualified_name` from its module."""
    found: object = find_importable_module(value)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found is value


def find_import_path(value: object) -> str | None:
    """Return where an importable module or one of its classes holds `value`, whatever its own name is."""
    if (module := find_importable_module(value)) is None:
        return None
    members = dict(vars(module))
    for name, member in list(members.items()):
        if issubclass(type(member), type) and member.__module__ == module.__name__:
            members |= {f"{name}.{key}": attribute for key, attribute in vars(member).items()}
    return next((f"{module.__name__}:{name}" for name, member in members.items() if member is value), None)
