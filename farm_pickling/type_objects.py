"""Pickle sentinels, type aliases, type parameters and NewTypes, which pickle itself sends only by name.

The value of a `type` statement and the bound of a type parameter are evaluated on first use, and may be
recursive or undefined. Only syntax creates such objects, so they are rebuilt from generated source whose
expressions call the original evaluation functions.
"""

from pkgutil import resolve_name
from types import FunctionType
from typing import Any, NewType, ParamSpec, TypeAliasType, TypeVar, TypeVarTuple

from farm_pickling.identity import (
    Reduction,
    find_import_path,
    find_object,
    get_token,
    is_importable,
    register_object,
)

TYPES = frozenset({sentinel, TypeAliasType, TypeVar, ParamSpec, TypeVarTuple, NewType})

_EVALUATORS = ("evaluate_value", "evaluate_bound", "evaluate_constraints", "evaluate_default")
_PREFIXES = {TypeVar: "", TypeVarTuple: "*", ParamSpec: "**"}
_KEYWORDS = ("bound", "covariant", "contravariant", "infer_variance")


def _get_evaluators(value: object) -> dict[str, Any]:
    return {name: evaluator for name in _EVALUATORS if (evaluator := getattr(value, name, None))}


def _format_call(value: Any, evaluator_name: str) -> str:
    """Return an expression that calls an evaluator of `value`. The argument is `Format.VALUE`."""
    return f"evaluators[{value.__name__!r}, {evaluator_name!r}](1)"


def _format_parameter(parameter: Any) -> str:
    """Return the declaration of a type parameter, as it stands between brackets."""
    templates = {"evaluate_bound": ": {}", "evaluate_constraints": ": (*{},)", "evaluate_default": " = {}"}
    parts = (templates[name].format(_format_call(parameter, name)) for name in _get_evaluators(parameter))
    return f"{_PREFIXES[type(parameter)]}{parameter.__name__}{''.join(parts)}"


def _reduce_declared(value: Any) -> Reduction:
    """Reduce a type alias or type parameter that was created by syntax."""
    if isinstance(value, TypeAliasType):
        parameters: tuple[Any, ...] = value.__type_params__
        signature = f"[{', '.join(map(_format_parameter, parameters))}]" if parameters else ""
        source = f"type {value.__name__}{signature} = {_format_call(value, 'evaluate_value')}"
        source += f"\nobjects = {value.__name__}, *{value.__name__}.__type_params__"
    else:
        parameters, source = (), f"def f[{_format_parameter(value)}](): pass\nobjects = f.__type_params__"
    tokens = [get_token(each) for each in (value, *parameters)]
    state = _get_evaluators(value), parameters
    return build_declared, (tokens, value.__module__, source), state, None, None, restore_evaluators


def reduce_type_object(value: Any) -> Reduction:
    """Return the reduction of an instance of one of `TYPES`."""
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    if isinstance(value, sentinel):
        if path := find_import_path(value):
            return resolve_name, (path,)
        keywords = {"repr": repr(value)}
    elif is_importable(value, qualified_name := getattr(value, "__qualname__", value.__name__)):
        return resolve_name, (f"{value.__module__}:{qualified_name}",)
    elif isinstance(value, NewType):
        arguments = (value.__supertype__,)
    elif any(isinstance(evaluator, FunctionType) for evaluator in _get_evaluators(value).values()):
        return _reduce_declared(value)
    elif isinstance(value, TypeAliasType):
        arguments, keywords = (value.__value__,), {"type_params": value.__type_params__}
    else:
        arguments = getattr(value, "__constraints__", ())
        keywords = {name: setting for name in _KEYWORDS if (setting := getattr(value, f"__{name}__", None))}
        keywords["default"] = value.__default__
    call = type(value), (value.__name__, *arguments), keywords
    return build_constructed, (get_token(value), value.__module__, call)


def build_constructed(token: str, module_name: str, call: tuple[Any, ...]) -> Any:
    """Return the object that has `token`, or create it by `call`: (type, arguments, keywords)."""
    if (known := find_object(token)) is not None:
        return known
    # These types take their `__module__` from the globals of the calling frame.
    namespace = {"__name__": module_name, "call": call}
    return register_object(token, eval("call[0](*call[1], **call[2])", namespace))


def build_declared(tokens: list[str], module_name: str, source: str) -> Any:
    """Return the object that has the first of `tokens`, or create one object for each by running `source`."""
    if (known := find_object(tokens[0])) is not None:
        return known
    namespace: dict[str, Any] = {"__name__": module_name, "evaluators": {}, "__farm_declared__": True}
    exec(source, namespace)
    objects = [register_object(*pair) for pair in zip(tokens, namespace["objects"], strict=True)]
    return objects[0]


def restore_evaluators(value: Any, state: tuple[dict[str, Any], tuple[Any, ...]]) -> None:
    """Connect an object from `build_declared` to its evaluation functions. An original is left unchanged."""
    evaluators, _ = state  # Unpickling an alias's parameters has restored their evaluators.
    for name, evaluator in evaluators.items():
        namespace = getattr(value, name).__globals__
        if "__farm_declared__" in namespace:
            namespace["evaluators"][value.__name__, name] = evaluator
