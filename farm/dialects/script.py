"""Read a job script and parse its scheduler directives."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from farm.dialects.syntax import HelpRequestedError, ParsedOptions, Syntax, UsageError
from farm.errors import InputError
from farm.model import limits
from farm.model.units import format_size
from farm.model.values import parse_text, prefix_errors, quote_value

PREFIXES = {"gridengine": "#$", "pbs": "#PBS", "slurm": "#SBATCH"}
# Text pasted from a web page can contain no-break spaces and Unicode dashes. Such a line must still be
# detected as a directive, and not be skipped as a comment.
_DIRECTIVE = re.compile(
    rb"^(?:[ \t]++(?=#PBS))?(#\$|#PBS|#SBATCH)(?:[ \t]|\xc2\xa0)*+(?:-[A-Za-z@-]|\xe2\x80[\x90-\x95])",
    re.MULTILINE,
)
_HEADER = re.compile(rb"(?:\s+|#.*)*+")
# Few scripts need the next three patterns, so they are compiled on first use.
_COMMENT = rb"(?<!\S)#.*"
_MODULE_CALL = (
    rb"(?m)(?:^|[;&|({`!]|\b(?:then|do|else|if|elif|while|until|time|eval)\b)"
    rb"[ \t]*+(?:module|ml)(?![\w.=(-]| +=)"
    rb"|(?<![\w./-])(?:module|ml)[ \t]+(?:-|load|add|purge|use|unload|swap|switch|restore|reset|list|avail)"
    rb"|[\"')][ \t]*+ml[ \t]+\w"
)
_PATH_RESET = rb"\bPATH=(?!\S{0,4096}\$\{?PATH\b)|/etc/profile\b(?!\.d)"
_TOKEN = re.compile(r"""(\s+)|"([^"]*)"|'([^']*)'|\\([\s#"'])|(#.*)|([^\s"'#\\]+|\\)|(.)""", re.DOTALL)


class Script(NamedTuple):
    """A script's content, with Unix line endings. `path` is None for standard input."""

    content: bytes
    path: str | None = None

    @classmethod
    def read(cls, path: str | None) -> Script:
        """Read the file `path`, or standard input if it is None or `-`. Raises OSError."""
        path = None if path == "-" else path
        with open(path or sys.stdin.fileno(), "rb", closefd=bool(path)) as file:
            content = file.read(limits.SCRIPT_BYTES + 1)
        if len(content) > limits.SCRIPT_BYTES:
            raise InputError(
                f"the script is over {format_size(limits.SCRIPT_BYTES)}; call it from a short one"
            )
        content = content.removeprefix("\ufeff".encode())
        # Convert CRLF only if the first line ends with it. Later CRLF bytes may be embedded data.
        if content.partition(b"\n")[0].endswith(b"\r"):
            content = content.replace(b"\r\n", b"\n")
        return cls(content, path)

    def detect_dialects(self, *, anywhere: bool = False) -> list[str]:
        """Return the dialects whose directives appear in the script, in order of first appearance.

        Unless `anywhere` is set, skip directives that may belong to a script which this one generates: Grid
        Engine's after the first here-document, and the others after the first command.
        """
        names, content = {prefix.encode(): name for name, prefix in PREFIXES.items()}, self.content
        header = len(content) if anywhere else next(_HEADER.finditer(content)).end()
        end = header + len(content[header:].partition(b"<<")[0])
        prefixes = (
            match[1]
            for match in _DIRECTIVE.finditer(content, 0, end)
            if match.start() < header or match[1] == b"#$"
        )
        return [names[prefix] for prefix in dict.fromkeys(prefixes)]

    def get_interpreter(self) -> list[str]:
        """Return the `#!` line split into arguments. Unlike the kernel, this allows several arguments."""
        first = self.content.partition(b"\n")[0]
        return os.fsdecode(first[2:]).split() if first.startswith(b"#!") else []

    def mentions_command(self, word: str) -> bool:
        """Return True if `word` occurs as a whole word, so that the script may call it."""
        if word.encode() not in self.content:
            return False
        return re.search(rb"(?<![\w./-])%b(?![\w.-])" % word.encode(), self.content) is not None

    def calls_module(self) -> bool:
        """Return True if the script calls `module` or `ml` (Environment Modules, Lmod) as a command."""
        is_mentioned = self.mentions_command("module") or self.mentions_command("ml")
        return is_mentioned and re.search(_MODULE_CALL, re.sub(_COMMENT, b"", self.content)) is not None

    def resets_path(self) -> bool:
        """Return True if the script may replace PATH instead of extending it."""
        return re.search(_PATH_RESET, self.content) is not None

    def parse_directives(
        self, syntax: Syntax, prefix: str, *, anywhere: bool = False, indented: bool = False
    ) -> ParsedOptions:
        """Parse the lines that start with `prefix`. Misplaced directives are reported as ignored.

        `anywhere` allows directives after the first command, and `indented` allows leading whitespace.
        """
        lines, misplaced, in_header = [], [], True
        for number, line in enumerate(os.fsdecode(self.content).split("\n"), 1):
            text = line.strip()
            if not (prefix and text.startswith(prefix)):
                in_header = in_header and text[:1] in ("", "#")
            elif not (in_header or anywhere):
                misplaced.append(f"{text} (after the first command)")
            elif line.startswith(prefix) or (indented and not re.match(r"\w", text.removeprefix(prefix))):
                lines.append((number, text.removeprefix(prefix)))
            elif text.removeprefix(prefix).lstrip().startswith("-"):
                misplaced.append(f"{text} (indented)")
        parsed = parse_lines(syntax, lines, self.path or "the script")
        parsed.ignored += misplaced
        return parsed


def parse_lines(syntax: Syntax, lines: Iterable[tuple[int, str]], source: str) -> ParsedOptions:
    """Parse (line number, text) pairs that contain only options. `source` names the file in `errors`."""
    parsed = ParsedOptions()
    for number, line in lines:
        try:
            line_options = _parse_line(syntax, line, f"{source}, line {number}")
        except InputError as error:
            parsed.errors.append(error)
            continue
        parsed.options += line_options.options
        parsed.ignored += line_options.ignored
    return parsed


def _parse_line(syntax: Syntax, line: str, location: str) -> ParsedOptions:
    try:
        with prefix_errors(location):
            args = list(split_arguments(parse_text(line)))
        parsed = syntax.parse(args)
    except HelpRequestedError:
        raise UsageError(f"{location}: --help is valid only on the command line; remove it") from None
    except UsageError as error:
        raise UsageError(f"{error} ({location})") from None
    if parsed.operands:
        raise UsageError(
            f"{location}: {quote_value(parsed.operands[0])} is not an option; quote values with spaces"
        )
    return parsed


def split_arguments(line: str) -> Iterator[str]:
    """Split `line` into arguments, without expansion. An unquoted `#` starts a comment, even mid-word."""
    word: list[str] = []
    for match in _TOKEN.finditer(line + " "):
        group_number = match.lastindex or 0
        if group_number == 7:
            raise InputError("a quote is not closed; close it")
        if group_number == 4 and match.end() > len(line.rstrip()):
            raise InputError("a directive cannot continue on the next line; remove the \\ and join the lines")
        if group_number not in (1, 5):
            word.append(match[group_number])
        elif word:
            yield "".join(word)
            word = []
