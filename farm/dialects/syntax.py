"""Declare a command's options in a table, and parse command lines against it."""

import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple
lazy import textwrap

from farm.errors import InputError
from farm.model.values import quote_value

type Style = Literal["words", "getopt", "permute"]
_MAX_LISTED_ERRORS = 20
_OPTION_SPEC = re.compile(r"(.+?)(=\?|=*)")


class VerbatimError(InputError):
    """An error whose text and exit code scripts depend on, so it is printed without a prefix."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class UsageError(InputError):
    """The command line cannot be parsed."""


class UnsupportedError(InputError):
    """The option is recognized, but farm does not support it."""


class HelpRequestedError(Exception):
    """The command line contains a help option. The exception's message is the help text."""


def combine_errors(errors: list[InputError]) -> InputError:
    """Return one error that lists `errors` and has the exit code of the first."""
    first = errors[0]
    if len(messages := list(dict.fromkeys(map(str, errors)))) == 1:
        return first
    # The message of a VerbatimError starts with the command's name.
    lines = (
        re.sub(r"^(sbatch|qsub): (error: |fatal: )?", "", line) for line in messages[:_MAX_LISTED_ERRORS]
    )
    text = "\n  ".join([f"{len(messages)} problems:", *lines])
    if isinstance(first, VerbatimError):
        return VerbatimError(text, first.exit_code)
    return UsageError(text) if isinstance(first, UsageError) else InputError(text)


class OptionSpec(NamedTuple):
    """One option. `remedy` is set if it is unsupported, and says what to use instead.

    `arity` is "" for a flag, "=" for one value, "==" for two, and "=?" for an optional attached value.
    """

    name: str
    spellings: tuple[str, ...]
    arity: str
    ignored: bool
    remedy: str | None


class ParsedOptions:
    """Parsed options in order of increasing precedence, under their canonical names, and the operands."""

    def __init__(self) -> None:
        self.options: list[tuple[str, str]] = []
        self.operands: list[str] = []
        self.ignored: list[str] = []
        self.errors: list[InputError] = []
        """The errors of invalid directives, which are reported together with those of the translation."""
        self.explicit_values: list[tuple[str, str]] = []
        """The (spelling, value) pairs of the supported options on one command line that have a value."""

    def __add__(self, later: ParsedOptions) -> ParsedOptions:
        merged = ParsedOptions()
        merged.options, merged.ignored = self.options + later.options, self.ignored + later.ignored
        merged.operands, merged.errors = later.operands, self.errors + later.errors
        return merged

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get_all(self, name: str) -> list[str]:
        """Return every value of the option `name`."""
        return [value for option, value in self.options if option == name]

    def get(self, name: str) -> str | None:
        """Return the value with the highest precedence, or None if the option is absent."""
        return self.get_last_of(name)[1]

    def get_last_of(self, *names: str) -> tuple[str | None, str | None]:
        """Return the name and value of the last of the mutually exclusive options `names`."""
        return next((pair for pair in reversed(self.options) if pair[0] in names), (None, None))

    def reject_empty_values(self) -> ParsedOptions:
        """Reject empty values, so that an unset shell variable cannot make a command select every job."""
        values = [*self.explicit_values, *(("the job id", argument) for argument in self.operands)]
        for description, value in values:
            if not value.replace(",", "").strip():
                raise UsageError(f"{description} is empty; give a value")
        return self

    def get_list(self, name: str) -> list[str]:
        """Return the items of all comma-separated values of the option `name`."""
        return [item for value in self.get_all(name) for item in value.split(",") if item]


class Syntax:
    """The options of a command, declared in the form `-J/--job-name= --hold -pe==`.

    In the style `words`, each option is a separate argument. `getopt` adds combined short options, attached
    values and abbreviated long names. `permute` also accepts options after operands.
    """

    def __init__(
        self, style: Style, supported: str, ignored: str = "", rejected: Mapping[str, str] | None = None
    ) -> None:
        self._style = style
        self.entries: dict[str, OptionSpec] = {}
        tables: list[tuple[str, bool, str | None]] = [(supported, False, None), (ignored, True, None)]
        tables += [(text, False, remedy) for text, remedy in (rejected or {}).items()]
        for text, is_ignored, remedy in tables:
            for names, arity in (
                match.groups() for match in map(_OPTION_SPEC.fullmatch, text.split()) if match
            ):
                spellings = tuple(names.split("/"))
                entry = OptionSpec(spellings[0], spellings, arity, is_ignored, remedy)
                self.entries |= dict.fromkeys(spellings, entry)

    def parse(self, args: Iterable[str], *, interspersed: bool = False) -> ParsedOptions:
        """Parse options up to the first operand or, with `interspersed` or `permute`, to the end."""
        parsed, remaining = ParsedOptions(), deque(args)
        while remaining:
            argument = remaining.popleft()
            if argument in ("--help", "-help"):
                raise HelpRequestedError(self._format_help())
            if argument == "--" and self._style != "words":
                parsed.options.append(("--", ""))
                break
            if argument == "-" or not argument.startswith("-"):
                parsed.operands.append(argument)
                if not interspersed and self._style != "permute":
                    break
            elif self._style == "words":
                self._consume_option(parsed, self._get_option(argument), argument, None, remaining)
            elif argument.startswith("--"):
                name, equals, value = argument.partition("=")
                self._consume_option(
                    parsed, self._match_long_option(name), name, value if equals else None, remaining
                )
            else:
                for offset, letter in enumerate(argument[1:], 2):
                    entry = self._get_option("-" + letter)
                    self._consume_option(
                        parsed, entry, "-" + letter, (entry.arity and argument[offset:]) or None, remaining
                    )
                    if entry.arity:
                        break
        parsed.operands += remaining
        return parsed

    def _get_option(self, spelling: str) -> OptionSpec:
        if spelling in self.entries:
            return self.entries[spelling]
        if self._style == "words":
            raise UsageError(f'invalid option argument "{quote_value(spelling)[1:-1]}"')
        raise UsageError(f"unrecognized option {quote_value(spelling)}")

    def _match_long_option(self, name: str) -> OptionSpec:
        candidates = {entry for spelling, entry in self.entries.items() if spelling.startswith(name)}
        if name in self.entries or not candidates:
            return self._get_option(name)
        if len(candidates) > 1:
            raise UsageError(f"option {quote_value(name)} is ambiguous; use its full name")
        return candidates.pop()

    def _consume_option(
        self,
        parsed: ParsedOptions,
        entry: OptionSpec,
        spelling: str,
        value: str | None,
        remaining: deque[str],
    ) -> None:
        if entry.remedy:
            raise UnsupportedError(f"farm does not support {spelling}; {entry.remedy}")
        if value is not None and not entry.arity:
            raise UsageError(f"option {spelling} takes no argument")
        if value is None and entry.arity in ("=", "=="):
            if len(remaining) < len(entry.arity):
                raise UsageError(f"{spelling} option must have argument")
            value = " ".join(remaining.popleft() for _ in entry.arity)
        parsed.options.append((entry.name, value or ""))
        if entry.ignored:
            parsed.ignored.append(f"{entry.name} {value}" if value else entry.name)
        elif value is not None:
            parsed.explicit_values.append((spelling, value))

    def _format_help(self) -> str:
        groups: dict[str, list[str]] = {"Supported": [], "Accepted and ignored": [], "Rejected": []}
        for entry in dict.fromkeys(self.entries.values()):
            title = "Rejected" if entry.remedy else "Accepted and ignored" if entry.ignored else "Supported"
            groups[title].append("/".join(entry.spellings))
        return "\n".join(
            textwrap.fill(f"{title}: {' '.join(names)}", 100, subsequent_indent="  ", break_on_hyphens=False)
            for title, names in groups.items()
            if names
        )
