"""Parse a shell line far enough to find each placeholder's quoting context and each simple command."""

import re
from dataclasses import dataclass, field
from typing import Literal

from farm.errors import InputError

PLACEHOLDER_MARKER = "\0"
"""Replaces a placeholder in the parsed text. A command cannot contain NUL, so it is unambiguous."""
EXPANSION = "\ufffc"
"""Replaces a parameter expansion or an arithmetic expansion in a word's text."""
SUBSTITUTION = "\ufffb"
"""Replaces a command substitution or a process substitution in a word's text."""
KEYWORDS = frozenset(["if", "then", "elif", "else", "while", "until", "do", "!", "{", "time", "coproc"])

type Quoting = Literal["bare", "double", "single", "ansi", "verbatim", "comment"]
"""In a `verbatim` context, a variable is not expanded, or shells differ in how they expand it."""

_REDIRECTION = re.compile(r"[0-9]*(<<<|<<-|<<|&>>|&>|>>|>&|<&|<>|>\||<(?!\()|>(?!\())")
_SHELL_VARIABLE = re.compile(r"\$(?:\{(?:SHELL|BASH)\}|(?:SHELL|BASH)\b)")
_SUBSCRIPT = re.compile(r"\[(?!\[ )[^\n;]{0,1000}?\]\+?=")
_VARIABLE_OPERAND = re.compile(r"[A-Za-z_$`]")
_EVALUATING_EXPANSION = re.compile(r"\{(!|.*@P|#?(\w+|[@*])(\[[^]]*|(\[.*\])?:(?![-=+?]).*)[A-Za-z_$`])")
"""Matches a `${...}` with indirection, prompt expansion, or a variable in its subscript or offset."""
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(slots=True)
class Word:
    """A span of the line, and its text without quotes."""

    start: int
    end: int
    text: str


@dataclass(slots=True)
class Syntax:
    """The result of parsing a line. `quoting` maps the offset of each placeholder to its context."""

    quoting: dict[int, Quoting] = field(default_factory=dict)
    commands: list[list[Word]] = field(default_factory=list)
    evaluated: list[str] = field(default_factory=list)
    """The names of the constructs that expand the content of a variable or a word a second time."""
    has_unparsed_command: bool = False


def scan_line(line: str) -> Syntax:
    """Parse a `line` in which PLACEHOLDER_MARKER replaces each placeholder. Raise InputError on bad "
    "syntax."""
    parser = _Parser(line)
    try:
        parser.parse_commands("")
    except RecursionError:
        raise InputError("the shell line is nested too deeply; put it in a script") from None
    return parser.syntax


class _Parser:
    """A recursive-descent parser that reads `line` from `position` up to `end`."""

    def __init__(self, line: str) -> None:
        self.line = line
        self.position = 0
        self.end = len(line)
        self.syntax = Syntax()
        self.pending_documents: list[tuple[Word, bool]] = []

    def starts_with(self, *texts: str) -> bool:
        return self.line.startswith(texts, self.position, self.end)

    def find_next(self, text: str) -> int:
        """Return the offset of the next `text`, or `end` if there is none."""
        found = self.line.find(text, self.position, self.end)
        return self.end if found < 0 else found

    def consume(self, stop: int, quoting: Quoting) -> str:
        """Advance to `stop` and return the text, recording `quoting` for each placeholder in it."""
        text = self.line[self.position : stop]
        for offset in (index for index, character in enumerate(text) if character == PLACEHOLDER_MARKER):
            self.syntax.quoting[self.position + offset] = quoting
        self.position = stop
        return text

    def expect(self, closer: str) -> None:
        if not self.starts_with(closer):
            raise InputError(f"the shell line lacks a closing {closer}; add it")
        self.position += len(closer)

    def parse_commands(self, closer: str) -> None:
        """Parse commands up to an unmatched `)` if `closer` is set, otherwise up to `end`."""
        words: list[Word] = []
        parenthesis_depth = case_depth = 0
        in_test_expression = False
        while self.position < self.end:
            if self.starts_with(" ", "\t", "\\\n"):
                self.position += 2 if self.starts_with("\\") else 1
            elif self.starts_with("#"):
                self.consume(self.find_next("\n"), "comment")
            elif self.starts_with("((") and not in_test_expression:
                self.parse_bracketed("(", ")", "arithmetic")
            elif not in_test_expression and (match := _REDIRECTION.match(self.line, self.position, self.end)):
                self.position = match.end()
                self.parse_redirection(match[1])
            elif self.starts_with(*"\n;&|()") or (in_test_expression and self.starts_with("<", ">")):
                character = self.line[self.position]
                if character == ")" and closer and not parenthesis_depth and not case_depth:
                    break
                parenthesis_depth = max(0, parenthesis_depth + (character == "(") - (character == ")"))
                self.position += 1
                if character == "\n":
                    self.parse_here_documents()
                if not in_test_expression:
                    words = []
            else:
                word = self.parse_word()
                raw = self.line[word.start : word.end]
                if not words and raw in KEYWORDS:
                    continue
                if not words:
                    self.syntax.commands.append(words)
                    case_depth = max(0, case_depth + (raw == "case") - (raw == "esac"))
                    in_test_expression = raw == "[["
                in_test_expression = in_test_expression and raw != "]]"
                words.append(word)
                if len(words) == 2 and words[0].text == "function":
                    words = []

    def parse_redirection(self, operator: str) -> None:
        while self.starts_with(" ", "\t"):
            self.position += 1
        word = self.parse_word()
        if operator in ("<<", "<<-"):
            if any(marker in word.text for marker in (PLACEHOLDER_MARKER, EXPANSION, SUBSTITUTION)):
                raise InputError("a here-document's end marker must be fixed text; use a word such as EOF")
            self.pending_documents.append((word, operator == "<<-"))
        elif operator in (">&", "<&") and not re.fullmatch("[0-9]*-?", word.text):
            self.syntax.evaluated.append(operator)

    def parse_here_documents(self) -> None:
        """Parse the bodies of the here-documents that the previous line opened."""
        pending_documents, self.pending_documents = self.pending_documents, []
        for marker, strip_tabs in pending_documents:
            terminator = re.compile("^" + "\t*" * strip_tabs + re.escape(marker.text) + "$", re.MULTILINE)
            match = terminator.search(self.line, self.position, self.end)
            stop, after = match.span() if match else (self.end, self.end)
            if self.line[marker.start : marker.end] == marker.text:
                outer_end, self.end = self.end, stop
                self.parse_double_quoted("")
                self.end = outer_end
            else:
                self.consume(stop, "verbatim")
            self.position = after

    def parse_word(self) -> Word:
        start = self.position
        text = []
        first_bracket = True
        while self.position < self.end:
            if self.starts_with("<(", ">("):
                text.append(self.parse_substitution())
            elif self.starts_with(*" \t\n;&|()<>"):
                break
            elif self.starts_with("'"):
                self.position += 1
                text.append(self.consume(self.find_next("'"), "single"))
                self.expect("'")
            elif self.starts_with("$'"):
                text.append(self.parse_ansi_quoted())
            elif self.starts_with('"', '$"'):
                self.position = self.find_next('"') + 1
                text.append(self.parse_double_quoted('"'))
            elif self.starts_with("[") and first_bracket and self.subscript_follows(start):
                text.append(self.parse_bracketed("[", "]", "an array subscript"))
            else:
                first_bracket = first_bracket and not self.starts_with("[")
                text.append(self.parse_word_part("bare"))
        return Word(start, self.position, "".join(text))

    def subscript_follows(self, start: int) -> bool:
        """Return True if this `[` opens an assignment's subscript, as in `a[1]=x` or `a=([1]=x)`."""
        named = (self.position == start and not self.starts_with("[ ")) or _NAME.fullmatch(
            self.line, start, self.position
        )
        return bool(named and _SUBSCRIPT.match(self.line, self.position, self.end))

    def parse_word_part(self, quoting: Quoting) -> str:
        """Parse one character, escape sequence or expansion, and return its text."""
        if self.starts_with("\\" + PLACEHOLDER_MARKER):
            raise InputError("a backslash precedes a placeholder; double it or remove it")
        if self.starts_with("\\"):
            return self.consume(min(self.position + 2, self.end), quoting)[1:].replace("\n", "")
        if self.starts_with("$") and (shell := _SHELL_VARIABLE.match(self.line, self.position, self.end)):
            self.position = shell.end()
            return "sh"
        if self.starts_with("$((", "$[", "${"):
            self.position += 1
            opener = self.line[self.position]
            construct = "${...}" if opener == "{" else "arithmetic"
            return self.parse_bracketed(opener, {"(": ")", "[": "]", "{": "}"}[opener], construct)
        if self.starts_with("$("):
            return self.parse_substitution()
        if self.starts_with("`"):
            return self.parse_backquoted()
        if self.starts_with("$") and (name := _NAME.match(self.line, self.position + 1, self.end)):
            self.position = name.end()
            return EXPANSION
        if self.starts_with(*("$" + character for character in "$#@*0123456789")):
            self.position += 2
            return EXPANSION
        return self.consume(self.position + 1, quoting)

    def parse_double_quoted(self, closer: str) -> str:
        text = []
        while self.position < self.end and not (closer and self.starts_with(closer)):
            text.append(self.parse_word_part("double"))
        self.expect(closer)
        return "".join(text)

    def parse_ansi_quoted(self) -> str:
        self.position += 2
        text = []
        while self.position < self.end and not self.starts_with("'"):
            text.append(
                self.parse_word_part("ansi")
                if self.starts_with("\\")
                else self.consume(self.position + 1, "ansi")
            )
        self.expect("'")
        return "".join(text)

    def parse_substitution(self) -> str:
        self.position += 2
        self.parse_commands(")")
        self.expect(")")
        return SUBSTITUTION

    def parse_backquoted(self) -> str:
        self.position += 1
        start = stop = self.position
        while stop < self.end and self.line[stop] != "`":
            stop += 2 if self.line[stop] == "\\" else 1
        stop = min(stop, self.end)
        if "\\" in self.line[start:stop]:
            # Backquotes remove one level of backslash escapes, and shells differ in the details.
            self.consume(stop, "verbatim")
            self.syntax.has_unparsed_command = True
        else:
            outer_end, self.end = self.end, stop
            self.parse_commands("")
            self.end = outer_end
        self.expect("`")
        return SUBSTITUTION

    def parse_bracketed(self, opener: str, closer: str, construct: str) -> str:
        """Parse up to the matching `closer`, and record `construct` if its content is evaluated."""
        start = self.position
        depth = 0
        while self.position < self.end:
            depth += self.starts_with(opener) * (opener != "{" or self.position == start) - self.starts_with(
                closer
            )
            if not depth:
                break
            if self.starts_with('"'):
                self.position += 1
                self.parse_double_quoted('"')
            elif self.starts_with("'") and self.line.find("'", self.position + 1, self.end) > 0:
                self.consume(self.line.index("'", self.position + 1) + 1, "verbatim")
            else:
                self.parse_word_part("verbatim")
        self.expect(closer)
        span = self.line[start : self.position]
        if (_EVALUATING_EXPANSION.match if opener == "{" else _VARIABLE_OPERAND.search)(span):
            self.syntax.evaluated.append(construct)
        return EXPANSION
