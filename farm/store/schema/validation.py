"""Validation of unpacked values against the schema, for the invariant checker and for tests.

msgspec cannot do this: it accepts undeclared fields in a TypedDict, and its decoder refuses strings that
are not UTF-8 and the empty lists that Lua packs for empty maps.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import NoneType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints, is_typeddict

type _Validator = Callable[[Any], str | None]


def find_mismatch(value: object, declared_type: Any) -> str | None:
    """Describe the first way in which `value` differs from `declared_type`, or return None."""
    return _build_validator(declared_type)(value)


def _find_first(validator: _Validator, items: Any) -> str | None:
    return next(filter(None, map(validator, items)), None)


def _build_predicate_validator(
    condition: Callable[[Any], bool], expected: object, then: _Validator | None = None
) -> _Validator:
    def validate(value: Any) -> str | None:
        if not condition(value):
            return f" is {value!r:.60}, not {expected}"
        return then(value) if then else None

    return validate


def _build_record_validator(record_type: Any) -> _Validator:
    validators = {name: _build_validator(hint) for name, hint in get_type_hints(record_type).items()}

    def validate_fields(record: Any) -> str | None:
        for name, value in record.items() if record else ():
            if name not in validators:
                return f".{name} is not declared in {record_type.__name__}"
            if mismatch := validators[name](value):
                return f".{name}{mismatch}"
        missing = record_type.__required_keys__.difference(record)
        return f".{min(missing)} is missing" if missing else None

    return _build_predicate_validator(
        lambda value: type(value) is dict or value == [], record_type.__name__, validate_fields
    )


@cache
def _build_validator(hint: Any) -> _Validator:
    origin, arguments = get_origin(hint), get_args(hint)
    if isinstance(hint, TypeAliasType):
        return _build_validator(hint.__value__)
    if isinstance(origin, TypeAliasType):
        return _build_validator(origin.__value__[arguments])
    if is_typeddict(hint):
        return _build_record_validator(hint)
    if origin is Literal:
        return _build_predicate_validator(arguments.__contains__, f"one of {arguments}")
    parts = [_build_validator(argument) for argument in arguments]
    if origin is Union:
        return lambda value: parts[0](value) if all(part(value) for part in parts) else None
    if origin in (dict, Mapping):
        return _build_predicate_validator(
            lambda value: isinstance(value, Mapping),
            "a map",
            lambda value: _find_first(parts[0], value) or _find_first(parts[1], value.values()),
        )
    if origin in (list, Sequence):
        return _build_predicate_validator(_is_sequence, "a list", lambda value: _find_first(parts[0], value))
    if origin is tuple:
        return _build_predicate_validator(
            lambda value: _is_sequence(value) and len(value) == len(parts),
            f"a list of {len(parts)}",
            lambda value: _find_first(lambda pair: pair[0](pair[1]), zip(parts, value, strict=True)),
        )
    # Lua has one number type, and packs a number as an integer whenever it is one.
    accepted = {float: (int, float), None: (NoneType,)}.get(hint, (hint,))
    return _build_predicate_validator(lambda value: type(value) in accepted, accepted[-1].__name__)


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple | range)
