"""The options of Grid Engine's qsub, and their sources: request files, directives and arguments."""

import os
import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from farm.dialects.script import Script, parse_lines
from farm.dialects.syntax import ParsedOptions, Syntax, VerbatimError
from farm.errors import InputError
from farm.model.values import quote_value

SYNTAX = Syntax(
    "words",
    "-N= -o= -e= -i= -j= -cwd -wd= -S= -b= -shell= -v= -V -t= -tc= -hold_jid= -hold_jid_ad= -h -a= -l= -q= "
    "-pe== -p= -r= -hard -soft -notify -sync= -terse -C= -@= -clear -w= -verify/--dry-run "
    "-m= -M=",
    ignored="-A= -P= -R= -js= -ac= -dc= -sc= -binding=",
    rejected={
        "-ar= -dl=": "reserve nodes with a group, and order jobs with -p",
        "-ckpt= -c=": "let the script save its state and exit with 99 to be run again",
        "-masterq=": "a job has one node; choose it with -q",
        "-now= -pty= -display=": "use `farm run` to watch a job",
        "-jsv=": "put the site's rules in a template",
    },
)
_RANGE = re.compile(r"([0-9]{1,15})(?:[-:]([0-9]{1,15})(?::([0-9]{1,15}))?)?")


class TaskRange(NamedTuple):
    """The value of `-t`. `last` is kept as given, even if `step` skips it."""

    first: int
    last: int
    step: int


def is_yes(parsed: ParsedOptions, option: str, default: bool = False) -> bool:
    """Parse the value of an option that takes y or n."""
    value = parsed.get(option)
    if value is not None and value.lower() not in ("y", "yes", "n", "no"):
        raise VerbatimError(f'qsub: invalid option argument "{option} {quote_value(value)[1:-1]}"', 7)
    return default if value is None else value[0] in "yY"


def is_binary(parsed: ParsedOptions) -> bool:
    """Return True if `-b y` makes the operands a command instead of a script."""
    return is_yes(parsed, "-b")


def merge_option_sources(parsed: ParsedOptions, script: Script | None) -> ParsedOptions:
    """Merge the `.sge_request` files, the script's directives and the command line, in that order."""
    parsed = _expand_option_files(parsed)
    defaults = ParsedOptions()
    for path in dict.fromkeys([Path.home() / ".sge_request", Path(".sge_request").absolute()]):
        if os.path.isfile(path):
            defaults += _read_option_file(str(path))
    prefix = (defaults + parsed).get("-C")
    if script:
        defaults += _expand_option_files(
            script.parse_directives(SYNTAX, "#$" if prefix is None else prefix, anywhere=True)
        )
    merged = defaults + parsed
    clear_indices = [index for index, (name, _) in enumerate(merged.options) if name == "-clear"]
    del merged.options[: clear_indices[-1] if clear_indices else 0]
    return merged


def _read_option_file(path: str) -> ParsedOptions:
    try:
        text = os.fsdecode(Script.read(path).content)
    except OSError as error:
        raise InputError(f"cannot read the options in {path[-200:]}: {error.strerror}") from None
    parsed = _drop_soft_requests(parse_lines(SYNTAX, enumerate(text.split("\n"), 1), path))
    if "-@" in parsed:
        raise InputError(f"{path} names another file of options; put them all in one")
    return parsed


def _drop_soft_requests(parsed: ParsedOptions) -> ParsedOptions:
    """Move soft requests to `ignored`. `-soft` applies until the end of its file or command line."""
    options, parsed.options, soft = parsed.options, [], False
    for name, value in options:
        soft = name == "-soft" or (soft and name != "-hard")
        if soft and name in ("-l", "-q"):
            parsed.ignored.append(f"-soft {name} {value}")
        else:
            parsed.options.append((name, value))
    return parsed


def _expand_option_files(parsed: ParsedOptions) -> ParsedOptions:
    """Replace each `-@ FILE` with the options in that file."""
    options, parsed.options = _drop_soft_requests(parsed).options, []
    for name, value in options:
        if name == "-@":
            included = _read_option_file(os.path.abspath(value))
            parsed.options += included.options
            parsed.ignored += included.ignored
            parsed.errors += included.errors
        else:
            parsed.options.append((name, value))
    return parsed


def parse_range(text: str) -> TaskRange:
    """Parse the value of `-t`. A comma-separated list is accepted if it is evenly spaced."""
    if match := _RANGE.fullmatch(text):
        first, last = sorted((int(match[1]), int(match[2] or match[1])))
        if step := int(match[3] or 1):
            return TaskRange(first, last, step)
    elif re.fullmatch(r"[0-9]{1,15}(,[0-9]{1,15})+", text):
        numbers = sorted(set(map(int, text.split(","))))
        if len(steps := {b - a for a, b in pairwise(numbers)} or {1}) == 1:
            return TaskRange(numbers[0], numbers[-1], steps.pop())
    raise VerbatimError("qsub: -t option only allows one range specification, as in -t 1-100:2", 7)
