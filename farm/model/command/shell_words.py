"""Split shell text into words without executing it. Any text is accepted; the result is approximate.

Nodes run this for every task and on truncated scripts, so it must be fast and must never raise. The parser in
`shell_syntax` is neither: it is exact and rejects what it cannot parse, because quoting depends on it.
"""

import glob
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_QUOTED = r"""'[^']*+'|"(?:\\.|[^"\\])*+"|\\."""
_TOKEN = re.compile(
    rf"""\\\n | \#[^\n]* | \$?\(\([^\n]{{0,1000}}?\)\) | \*\)
    | (?P<separator>[<>]\( | \$\( | &(?!>) | [;|()`\n])
    | [0-9]?(?P<redirection>&?>>? (?![&|]) | >[&|] | <[<&>]{{0,2}})
    | (?P<word>(?:{_QUOTED} | \$\{{[^}}\n]{{0,1000}}\}} | \$(?!\() | [^\s;&|()<>`'"\\$])++)""",
    re.VERBOSE | re.DOTALL,
)
_VARIABLE = r"\$(?:\{(?P<braced>\w+)\}|(?P<name>[A-Za-z_]\w*|[0-9]))"
_BARE_PART = re.compile(
    rf"""{_VARIABLE}|'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|\\(?P<escaped>.)|(?P<text>[^$'"\\]+)|\$""",
    re.DOTALL,
)
_DOUBLE_QUOTED_PART = re.compile(
    rf"""{_VARIABLE}|\\(?P<escaped>[$"\\`])|(?P<text>[^$\\]+|\\)|\$""", re.DOTALL
)
_BRACE_EXPANSION = re.compile(r"\{[^{}]*(?:,|\.\.)[^{}]*\}")
_NOT_A_PATTERN = re.compile(rf"{_QUOTED}|\$\{{[^}}]*\}}|\$.", re.DOTALL)
_SUBSTITUTION = re.compile(r"\$\(([^()]+)\)")
_KEYWORDS = frozenset(
    ["if", "then", "elif", "else", "while", "until", "do", "!", "{", "time", "exec", "export"]
)


class SimpleCommand(NamedTuple):
    """Unexpanded words, and file redirections as pairs of operator and unexpanded target."""

    words: list[str]
    redirections: list[tuple[str, str]]


def split_commands(text: str) -> list[SimpleCommand]:
    """Return the simple commands of `text`, including those in substitutions."""
    commands, operator = [SimpleCommand([], [])], ""
    for token in _TOKEN.finditer(text):
        if token["separator"]:
            commands.append(SimpleCommand([], []))
        elif token["redirection"]:
            operator = token["redirection"]
        elif word := token["word"]:
            if '"' in word:
                for inner_text in _SUBSTITUTION.findall(word):
                    commands[-1:-1] = split_commands(inner_text)
            if not operator and (commands[-1].words or word not in _KEYWORDS):
                commands[-1].words.append(word)
            elif operator and operator not in ("<<", "<<<", "<&", ">&"):
                commands[-1].redirections.append((operator, word))
            operator = ""
    return [command for command in commands if command.words or command.redirections]


def iter_argument_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each word that is not a program name, an assignment or a redirection target."""
    has_program = is_target = False
    outer_states: list[bool] = []
    for token in _TOKEN.finditer(text):
        if separator := token["separator"]:
            if separator.endswith("("):
                outer_states.append(has_program)
            has_program = outer_states.pop() if separator == ")" and outer_states else False
            is_target = False
        elif token["redirection"]:
            is_target = True
        elif word := token["word"]:
            if is_target:
                is_target = False
            elif has_program:
                yield token.span()
            else:
                has_program = word not in _KEYWORDS and not re.match(r"\w+\+?=", word)


def is_pattern(word: str) -> bool:
    """Return True if `word` has an unquoted wildcard or brace expansion."""
    bare = _NOT_A_PATTERN.sub("", word)
    return "*" in bare or "?" in bare or ("[" in bare and "]" in bare) or bool(_BRACE_EXPANSION.search(bare))


def expand_word(
    word: str, get_variable: Callable[[str], str | None], *, as_pattern: bool = False
) -> str | None:
    """Remove quotes and substitute variables. Return None if the value is known only at run time.

    With `as_pattern`, the result is a glob pattern in which a brace expansion is a wildcard.
    """
    escape = glob.escape if as_pattern else str

    def expand_parts(text: str, syntax: re.Pattern[str]) -> str | None:
        values = []
        for part in syntax.finditer(text):
            if (kind := part.lastgroup) is None:
                return None
            if kind == "double":
                value = expand_parts(part[kind], _DOUBLE_QUOTED_PART)
            elif kind == "text" and syntax is _BARE_PART:
                value = _BRACE_EXPANSION.sub("*", part[kind]) if as_pattern else part[kind]
            else:
                value = get_variable(part[kind]) if kind in ("braced", "name") else part[kind]
                value = value and escape(value)
            if value is None:
                return None
            values.append(value)
        return "".join(values)

    return expand_parts("${HOME}" + word[1:] if word.startswith("~/") else word, _BARE_PART)
