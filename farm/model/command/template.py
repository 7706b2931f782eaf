"""Compile a command with placeholders so that each value reaches the program unchanged.

Values are never inserted into the source of a shell line. A prelude assigns each value to a variable in
single quotes, and each placeholder becomes a variable reference that suits its quoting context. Unlike
environment variables, a prelude also reaches a shell that runs under `sudo`, `env -i` or `docker run`.
"""

import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache

from farm.errors import InputError
from farm.model.command.placeholders import (
    Placeholder,
    Segment,
    Values,
    compile_segments,
    get_placeholders,
    split_placeholders,
)
from farm.model.command.shell_hazards import (
    EVALUATED_VARIABLES,
    ONLY_NUMBERS,
    ONLY_PLAIN_WORDS,
    Hazard,
    find_program_hazards,
    find_shell,
    find_shell_launcher,
    remove_intended_evals,
)
from farm.model.command.shell_syntax import PLACEHOLDER_MARKER, Quoting, scan_line
from farm.model.sweep.axes import LIST_SEPARATOR, NumberAxis
from farm.model.sweep.parameters import BUILT_IN_NAMES
from farm.model.sweep.product import Sweep
from farm.model.values import quote_value
lazy from farm.model.command.list_words import ListLine, check_word, find_list_placeholder, split_rows

_REFERENCES: dict[Quoting, str] = {
    "bare": '"${%s}"',
    "double": "${%s}",
    "single": "'\"${%s}\"'",
    "ansi": "'\"${%s}\"$'",
}
_SEQUENCE = re.compile(
    rf"\{{(?:-?[0-9]+|{PLACEHOLDER_MARKER})(?:\.\.(?:-?[0-9]+|{PLACEHOLDER_MARKER})){{1,2}}\}}"
)


class CommandTemplate:
    """The arguments of a sweep's command, compiled for expansion with each task's values."""

    def __init__(self, words: Sequence[str], names: Sequence[str], list_names: Sequence[str] = ()) -> None:
        self._words, self._list_names = list(words), list_names
        self._unquoted_placeholders: list[Placeholder] = []
        segments = [split_placeholders(word, names) for word in words]
        self._renderers = {
            index: compile_segments(parts) for index, parts in enumerate(segments) if len(parts) > 1
        }
        self._texts = texts = [_join_with_markers(parts) for parts in segments]
        self._line_index: int | None = None
        launcher_index = find_shell_launcher(texts)
        if (shell := find_shell(texts)) and (launcher_index is None or shell[0] < launcher_index):
            program, operand, is_line = shell
            if operand is not None and is_line:
                self._line_index = operand
                if PLACEHOLDER_MARKER in texts[operand]:
                    bash = posixpath.basename(texts[program]) == "bash"
                    self._renderers[operand] = self._compile_line(segments[operand], bash=bash)
                    if list_names and find_list_placeholder(segments[operand], list_names):
                        self._renderers[operand] = self._compile_list_line(segments[operand], bash=bash)
        self._repeated_indices: list[int] = []
        """The words to repeat for each row of the task's group, in descending order."""
        for index, parts in enumerate(segments) if list_names else ():
            if index != self._line_index and (placeholder := find_list_placeholder(parts, list_names)):
                check_word(parts, placeholder)
                self._repeated_indices.insert(0, index)

    def render(self, values: Values) -> list[str]:
        """Return the arguments for the task that has `values`."""
        words = self._words.copy()
        for index, render in self._renderers.items():
            words[index] = render(values)
        for index in self._repeated_indices:
            words[index : index + 1] = map(self._renderers[index], split_rows(values, self._list_names))
        return words

    def check(self, sweep: Sweep, env: Mapping[str, str], paths: Iterable[str]) -> None:
        """Reject `sweep` if the command evaluates text anywhere and uses a value that could then execute.

        `env` and `paths` are the other options whose placeholders pass values to the command.
        """
        _check_values(
            sweep,
            self._unquoted_placeholders,
            [Hazard("a placeholder that cannot be quoted", ONLY_NUMBERS)],
            split_lists=True,
        )
        used_placeholders = [placeholder for path in paths for placeholder in _find_placeholders(path, sweep)]
        for name, value in env.items():
            if EVALUATED_VARIABLES.fullmatch(name):
                _check_values(sweep, _find_placeholders(value, sweep), [Hazard(name, ONLY_PLAIN_WORDS)])
        used_placeholders += (each for text in env.values() for each in _find_placeholders(text, sweep))
        for text in (*self._words, *env.values()):
            for name in re.findall(r"FARM_PARAM(\w*)", remove_intended_evals(text)):
                # An incomplete name, as in ${!FARM_PARAM_@}, can read every parameter with that prefix.
                is_complete = name[1:] in sweep.names
                used_placeholders += map(
                    Placeholder, [name[1:]] if is_complete else _filter_names(sweep, name[1:])
                )
        hazards = list(find_program_hazards(self._texts, quoted_line=self._line_index))
        word_placeholders = (each for word in self._words for each in _find_placeholders(word, sweep))
        _check_values(sweep, word_placeholders, hazards, split_lists=True)
        _check_values(sweep, used_placeholders, hazards)

    def _compile_list_line(self, segments: Sequence[Segment], *, bash: bool) -> Callable[[Values], str]:
        """Compile a `-c` line with list parameters. The line is rewritten once for each group size."""
        line = ListLine(segments, self._list_names)

        @lru_cache
        def compile_for_size(row_count: int) -> Callable[[Values], str]:
            return self._compile_line(list(line.iter_segments(row_count)), bash=bash)

        def render(values: Values) -> str:
            rows = split_rows(values, self._list_names)
            return compile_for_size(len(rows))(line.flatten_rows(rows))

        return render

    def _compile_line(self, segments: Sequence[Segment], *, bash: bool) -> Callable[[Values], str]:
        """Compile a `-c` line into a function that returns the prelude followed by the rewritten line."""
        line = _join_with_markers(segments)
        placeholders_by_offset = dict(
            zip(
                (match.start() for match in re.finditer(PLACEHOLDER_MARKER, line)),
                get_placeholders(segments),
                strict=True,
            )
        )
        if line.strip() == PLACEHOLDER_MARKER:
            placeholder = get_placeholders(segments)[0]
            raise InputError(
                f"{placeholder} is the whole shell line, but a value is never run as code; "
                f"to run it deliberately, use --shell 'eval \"$FARM_PARAM_{placeholder.name}\"'"
            )
        syntax = scan_line(line)
        sequences = {offset for match in _SEQUENCE.finditer(line) for offset in range(*match.span())}
        variables: dict[Placeholder, str] = {}
        body: list[Segment] = []
        literal_start = 0
        for offset, placeholder in placeholders_by_offset.items():
            quoting = syntax.quoting[offset]
            body.append(line[literal_start:offset])
            literal_start = offset + 1
            if quoting == "comment":
                body.append(str(placeholder))
            elif (
                quoting == "verbatim"
                or (quoting == "ansi" and not bash)
                or (offset in sequences and quoting == "bare")
            ):
                self._unquoted_placeholders.append(placeholder)
                body.append(placeholder)
            else:
                body.append(_REFERENCES[quoting] % _get_variable_name(placeholder, variables))
        render_body = compile_segments([*body, line[literal_start:]])
        assignments = [
            (name, placeholder.name, placeholder.render) for placeholder, name in variables.items()
        ]
        return lambda values: (
            "".join(f"{name}={shlex.quote(render(values[key]))}; " for name, key, render in assignments)
            + render_body(values)
        )


def _find_placeholders(text: str, sweep: Sweep) -> list[Placeholder]:
    return get_placeholders(split_placeholders(text, sweep.names))


def _filter_names(sweep: Sweep, prefix: str) -> list[str]:
    return [name for name in sweep.names if name.startswith(prefix)]


def _check_values(
    sweep: Sweep,
    used_placeholders: Iterable[Placeholder],
    hazards: Iterable[Hazard],
    *,
    split_lists: bool = False,
) -> None:
    """Reject `sweep` if a value of one of `used_placeholders` violates the rule of one of `hazards`.

    `split_lists` is True if each item of a list parameter reaches the command as a word of its own.
    """
    text_placeholders = [
        placeholder
        for placeholder in dict.fromkeys(used_placeholders)
        if placeholder.name not in BUILT_IN_NAMES
        and not isinstance(sweep.get_axis(placeholder.name), NumberAxis)
    ]
    constructs = {rule: construct for construct, rule in hazards} if text_placeholders else {}
    for placeholder in text_placeholders:
        for rule, construct in constructs.items():
            values = sweep.get_axis(placeholder.name).iter_column(placeholder.name)
            if split_lists and placeholder.name in sweep.list_names:
                values = (item for value in values for item in value.split(LIST_SEPARATOR))
            for value in map(placeholder.render, values):
                if not rule.allows(value):
                    raise InputError(
                        f"the command contains {construct}, so {placeholder} could be executed as code, and "
                        f"{quote_value(value)} is not {rule.description}; move that part into a script, "
                        "and pass the value as its argument"
                    )


def _join_with_markers(segments: Sequence[Segment]) -> str:
    """Join `segments`, with PLACEHOLDER_MARKER in place of each placeholder."""
    return "".join(segment if isinstance(segment, str) else PLACEHOLDER_MARKER for segment in segments)


def _get_variable_name(placeholder: Placeholder, variables: dict[Placeholder, str]) -> str:
    """Return the shell variable for `placeholder`, adding a unique name to `variables` on first use."""
    if placeholder not in variables:
        name = "farm_" + re.sub(r"\W", "_", str(placeholder)[1:-1], flags=re.ASCII)
        while name in variables.values():
            name += "_"
        variables[placeholder] = name
    return variables[placeholder]
