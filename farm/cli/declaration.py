"""Building blocks for commands: shared option groups and the layout of `--help`.

This is the only module that uses Typer's private copy of Click, `typer._click`.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from typer import _click
from typer._click import exceptions
from typer.core import TyperArgument, TyperCommand

lazy from farm.cli.equivalents import OPTION_EQUIVALENTS

ClickCommand = _click.Command
ClickContext = _click.Context
UsageError = exceptions.UsageError

type Function = Callable[..., None]
type Decorator = Callable[[Function], Function]


class PlainHelp(_click.Command):
    """Formats help as plain text, with options grouped by topic and the examples last, unwrapped."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        description, _, examples = (self.help or "").partition("\nExamples:\n")
        self.help: str = description.strip()
        self.examples = [line.strip() for line in examples.splitlines()]

    def help_sections(self, ctx: _click.Context) -> dict[str, list[tuple[str, str]]]:
        """Return the (name, description) rows of the help, by heading."""
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row and row[1]:
                if isinstance(parameter, TyperArgument):  # Typer appends the Python type, as in `NAME <str>`.
                    row = parameter.display_name_raw, row[1]
                topic = getattr(parameter, "rich_help_panel", None)
                sections.setdefault(topic or f"{parameter.param_type_name.title()}s", []).append(row)
        return dict(sorted(sections.items(), key=lambda section: section[0] == "Options"))

    def format_options(self, ctx: _click.Context, formatter: _click.HelpFormatter) -> None:
        for heading, rows in self.help_sections(ctx).items():
            with formatter.section(heading):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: _click.Context, formatter: _click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            formatter.write("".join(f"  {line}\n" for line in self.examples))


class Command(PlainHelp, TyperCommand):
    """A command that records its unparsed arguments, and names the equivalents of foreign options."""

    def parse_args(self, ctx: _click.Context, args: list[str]) -> list[str]:
        ctx.meta[__name__] = list(args)
        try:
            return super().parse_args(ctx, args)
        except exceptions.NoSuchOption as error:
            equivalent = OPTION_EQUIVALENTS.get(error.option_name)
            if equivalent and any(equivalent.split()[0] in parameter.opts for parameter in self.params):
                ctx.fail(f"There is no option {error.option_name}. The equivalent is {equivalent}.")
            raise

    def collect_usage_pieces(self, ctx: _click.Context) -> list[str]:
        """Return each argument's metavar as declared. Typer would add braces, brackets and an ellipsis."""
        parts = []
        for parameter in self.params:
            if isinstance(parameter, TyperArgument):
                metavar = parameter.display_name_raw
                parts.append(metavar if parameter.required or metavar.startswith("[") else f"[{metavar}]")
        return parts if parts and parts[0].startswith("[OPTIONS]") else ["[OPTIONS]", *parts]


def get_raw_arguments(ctx: _click.Context) -> list[str]:
    """Return the unparsed arguments that follow the command's name."""
    return list(ctx.meta[__name__])


def with_context_settings(**settings: Any) -> Decorator:
    """Return a decorator that sets a command's Typer `context_settings`."""

    def decorate(function: Function) -> Function:
        vars(function)["context_settings"] = settings
        return function

    return decorate


def declare_option_group(
    name: str, combine: Callable[..., Any], options: Mapping[str, tuple[Any, Any]]
) -> Decorator:
    """Return a decorator that exposes a command's parameter `name` as several options.

    `options` maps each keyword of `combine` to (type, `typer.Option`). The command receives the result of
    `combine`.
    """
    added_parameters = [
        inspect.Parameter(
            f"{name}_{key}", inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=option
        )
        for key, (annotation, option) in options.items()
    ]

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def command(**values: Any) -> None:
            combined = combine(**{key: values.pop(f"{name}_{key}") for key in options})
            function(**values, **{name: combined})

        other_parameters = [
            other for other in inspect.signature(function).parameters.values() if other.name != name
        ]
        vars(command)["__signature__"] = inspect.Signature([*other_parameters, *added_parameters])
        return command

    return decorate
