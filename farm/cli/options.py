"""The model's submit options as command-line options."""

from collections.abc import Iterable
from typing import Any

import typer

from farm.cli.declaration import Decorator, declare_option_group
from farm.model.job.options import Option

Options = dict[str, Any]
"""The options that were given, by their Python names. The model parses their text."""

_TYPES = {"flag": bool, "value": str, "repeated": list[str]}


def _drop_unset(**values: Any) -> Options:
    return {name: value for name, value in values.items() if value is not None and value is not False}


def with_options(options: Iterable[Option]) -> Decorator:
    """Return a decorator that provides the parameter `options: Options` from the flags of `options`."""
    declared = {
        option.name: (
            _TYPES[option.kind],
            typer.Option(
                None, *option.flags, help=option.help, metavar=option.metavar, rich_help_panel=option.topic
            ),
        )
        for option in options
        if option.flags
    }
    return declare_option_group("options", _drop_unset, declared)
