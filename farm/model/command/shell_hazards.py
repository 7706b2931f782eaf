"""Find the constructs that make a shell evaluate text, and the values that each construct could execute.

Values are not traced to a construct. If a command has one anywhere, every value that it uses must be safe
for that construct, because variables, functions, pipes and files can all carry a value there.
"""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from farm.errors import InputError
from farm.model.command.shell_syntax import EXPANSION, PLACEHOLDER_MARKER, SUBSTITUTION, scan_line
from farm.model.sweep.parameters import NUMBER

SHELLS = frozenset(["sh", "bash", "dash", "ash", "ksh", "mksh", "zsh", "rbash"])
WRAPPERS = frozenset(
    [
        *("docker", "podman", "apptainer", "singularity", "conda", "mamba", "micromamba", "pixi", "uv"),
        *("env", "sudo", "nice", "nohup", "timeout", "time", "xargs", "setsid", "stdbuf", "exec", "flock"),
        *("taskset", "numactl", "ionice", "chrt", "prlimit", "unshare", "srun", "mpirun", "mpiexec"),
        *("command", "builtin"),
    ]
)
"""Programs that run their arguments as a command."""
EVALUATED_VARIABLES = re.compile(
    r"S?RANDOM|OPTIND|HISTCMD|SECONDS|PS[014]|BASH_ENV|PROMPT_COMMAND|BASH_FUNC_\S+|FARM_PROLOGUE"
)

_SHELL_LAUNCHERS = frozenset(["ssh", "rsh", "autossh", "pdsh"])
"""Programs that pass their arguments or their standard input to a shell."""
_COMMON_WORD_LAUNCHERS = frozenset(["watch", "parallel", "sg"])
_LAUNCHERS_WITH_C = frozenset(["su", "runuser", "flock", "script", "csh", "tcsh", "fish"])
_NON_WRAPPERS = frozenset(["echo", "printf", "grep", "ls", "cat", "cp", "mv", "[", "[[", "test", "for"])
_EVALUATORS = frozenset(["eval", "trap", "alias", "compgen", "complete", "bind", "fc"])
_NAME_BUILTINS = frozenset(["read", "mapfile", "readarray", "unset", "getopts"])
_DECLARATIONS = frozenset(["declare", "typeset", "local", "export", "readonly"])
_INTERPRETERS = SHELLS.union(
    _SHELL_LAUNCHERS,
    _COMMON_WORD_LAUNCHERS,
    _LAUNCHERS_WITH_C,
    _EVALUATORS,
    _NAME_BUILTINS,
    _DECLARATIONS,
    ["let"],
)
_COUNT_OPTIONS = frozenset(["-n", "-np", "-N", "-c", "-P"])
"""Options of wrappers that take a number, as in `mpirun -np $FARM_CPUS`."""
_COMPARISONS = frozenset(["-eq", "-ne", "-lt", "-le", "-gt", "-ge"])
_OPTION_C = re.compile(r"-[A-Za-z]*c(\w*\s.*)?|--(session-)?command(=.*)?", re.DOTALL)
_ASSIGNMENT = re.compile(rf"([A-Za-z_]\w*){EXPANSION}?\+?=")
_DYNAMIC = re.compile(f"[{PLACEHOLDER_MARKER}{EXPANSION}{SUBSTITUTION}]")
_INTENDED_EVAL = re.compile(r'\beval +"\$\{?FARM_(PARAM_\w+|PROLOGUE)\}?"(?= *($|[\n;&|)<>]|[0-9]>))')


class Rule(NamedTuple):
    """A test that values must pass, and its description. Numbers pass every rule."""

    allows: Callable[[str], object]
    description: str


ONLY_NUMBERS = Rule(re.compile(NUMBER).fullmatch, "a number")
ONLY_PLAIN_WORDS = Rule(re.compile(rf"{NUMBER}|(?!.*FARM_PARAM)[\w./][\w./:@+,-]*").fullmatch, "a plain word")
NO_EXPANSIONS = Rule(re.compile(r"(?!.*FARM_PARAM)[^$`\\%=<>]*", re.DOTALL).fullmatch, "free of $`\\%=<>")
NO_INTERPRETERS = Rule(
    lambda value: posixpath.basename(value) not in _INTERPRETERS and not _OPTION_C.fullmatch(value),
    "an ordinary program or argument",
)


class Hazard(NamedTuple):
    """A construct that evaluates text, and the rule that it imposes on all values."""

    construct: str
    rule: Rule


def find_shell(words: Sequence[str]) -> tuple[int, int | None, bool] | None:
    """Find a shell in `words`. Return its index, its first operand's index, and whether that is a `-c` "
    "line."""
    for index, word in enumerate(words):
        if posixpath.basename(word) not in SHELLS or "--version" in words[index + 1 : index + 2]:
            continue
        position, flags = index + 1, ""
        while (
            position < len(words)
            and words[position].startswith(("-", "+"))
            and PLACEHOLDER_MARKER not in words[position]
        ):
            option = words[position]
            position += 1
            if option in ("-", "--"):
                break
            if option.startswith("--"):
                position += option in ("--rcfile", "--init-file")
            else:
                flags += option
                position += option.lower().count("o")
        operand = position if position < len(words) and ("c" in flags or "s" not in flags) else None
        if index == 0 or "c" in flags or posixpath.basename(words[0]) in WRAPPERS:
            return index, operand, "c" in flags
    return None


def find_shell_launcher(words: Sequence[str]) -> int | None:
    """Return the index of a program that passes the words after it to another shell.

    Any program may be a wrapper, so every word is searched. A name that is also a common word counts only
    as the first word or after a known wrapper.
    """
    names = list(map(posixpath.basename, words))
    if not names or names[0] in _NON_WRAPPERS:
        return None
    last_c = max((index for index, word in enumerate(words) if _OPTION_C.fullmatch(word)), default=0)
    for index, name in enumerate(names):
        is_launcher = name in _SHELL_LAUNCHERS | _COMMON_WORD_LAUNCHERS or (
            name in _LAUNCHERS_WITH_C and index < last_c
        )
        is_common_word = name in _COMMON_WORD_LAUNCHERS or name == "script"
        if is_launcher and (not is_common_word or not index or names[0] in WRAPPERS):
            return index
    return None


def remove_intended_evals(line: str) -> str:
    """Remove each `eval "$FARM_PARAM_name"`, which is the documented way to run a value."""
    return _INTENDED_EVAL.sub(":", line)


def find_line_hazards(line: str, *, reparsed: bool = False) -> Iterator[Hazard]:
    """Yield the hazards of a shell line. `reparsed` means that values are part of the line's source."""
    try:
        syntax = scan_line(remove_intended_evals(line))
    except InputError:
        yield Hazard("syntax that farm cannot parse", ONLY_PLAIN_WORDS)
        return
    yield from (Hazard(construct, NO_EXPANSIONS) for construct in syntax.evaluated)
    if syntax.has_unparsed_command:
        yield Hazard("backquotes with a backslash", ONLY_PLAIN_WORDS)
    for command in syntax.commands:
        words = [word.text for word in command]
        yield from _find_builtin_hazards(words, reparsed=reparsed)
        yield from find_program_hazards(words)


def find_program_hazards(words: Sequence[str], *, quoted_line: int | None = None) -> Iterator[Hazard]:
    """Yield the hazards of one command. `quoted_line` is the index of the line whose values farm quotes."""
    words = words if quoted_line is not None else _strip_assignments(words)
    shell, launcher_index = find_shell(words), find_shell_launcher(words)
    if launcher_index is not None and not (shell and shell[0] < launcher_index):
        name, arguments = posixpath.basename(words[launcher_index]), words[launcher_index + 1 :]
        if name not in _LAUNCHERS_WITH_C or _DYNAMIC.search("".join(arguments)):
            yield Hazard(name, ONLY_PLAIN_WORDS)
        else:
            yield from (hazard for word in arguments for hazard in find_line_hazards(word))
    if words and PLACEHOLDER_MARKER in words[0] and _DYNAMIC.search("".join(words[1:])):
        yield Hazard("a placeholder as a command", NO_INTERPRETERS)
    if not shell:
        return
    index, operand, is_line = shell
    if not is_line:
        yield from _find_script_hazards(None if operand is None else words[operand])
    elif operand is not None and operand == quoted_line:
        yield from find_line_hazards(words[operand])
    elif operand is not None:
        # These two programs insert their input into the source of the line.
        replaces = "{}" in words[operand] or any(re.match("-[Ii]|--replace", word) for word in words[:index])
        if replaces and {"xargs", "find"}.intersection(words[:index]):
            yield Hazard("a shell line that xargs or find completes", ONLY_PLAIN_WORDS)
        yield from _find_source_hazards("a nested shell", words[operand])
    elif "xargs" in words[:index]:
        yield from _find_script_hazards(None)


def _strip_assignments(words: Sequence[str]) -> Sequence[str]:
    return words[
        next((index for index, word in enumerate(words) if not _ASSIGNMENT.match(word)), len(words)) :
    ]


def _find_source_hazards(construct: str, source: str) -> Iterator[Hazard]:
    if _DYNAMIC.search(source):
        yield Hazard(construct, ONLY_PLAIN_WORDS)
    yield from find_line_hazards(source, reparsed=True)


def _find_script_hazards(path: str | None) -> Iterator[Hazard]:
    if path is None or path.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/fd/")):
        yield Hazard("a shell that reads its standard input", ONLY_NUMBERS)
    elif path == SUBSTITUTION:
        yield Hazard("a generated script", ONLY_PLAIN_WORDS)
    elif path.startswith((PLACEHOLDER_MARKER, "-")) or path == EXPANSION:
        yield Hazard("a variable option of a shell", NO_INTERPRETERS)


def _find_builtin_hazards(words: Sequence[str], *, reparsed: bool) -> Iterator[Hazard]:
    for match in filter(None, map(_ASSIGNMENT.match, words)):
        if EVALUATED_VARIABLES.fullmatch(match[1]) and _DYNAMIC.search(match.string):
            yield Hazard(match[1], NO_EXPANSIONS)
    words = _strip_assignments(words)
    if words and posixpath.basename(words[0]) in WRAPPERS:
        words = [
            word
            for previous, word in pairwise(words)
            if word not in WRAPPERS and previous not in _COUNT_OPTIONS and not re.match(r"[-0-9]|\w+=", word)
        ]
    if not words:
        return
    name, *arguments = words
    if reparsed and name.startswith((PLACEHOLDER_MARKER, EXPANSION)) and "/" not in name:
        yield Hazard("evaluated text that starts with a variable or a placeholder", ONLY_NUMBERS)
    elif name.endswith((EXPANSION, SUBSTITUTION)):
        yield Hazard("a variable as a command", ONLY_PLAIN_WORDS)
    elif name in _EVALUATORS:
        yield from _find_source_hazards(name, " ".join(arguments))
    elif name in ("source", ".") and arguments:
        yield from _find_script_hazards(arguments[0])
    elif _evaluates_names(name, arguments):
        yield Hazard(name, NO_EXPANSIONS)


def _evaluates_names(name: str, arguments: Sequence[str]) -> bool:
    """Return True if the builtin may take text as arithmetic or as a variable name, with its subscript."""
    dynamic = [word for word in arguments if _DYNAMIC.search(word)]
    if name in _DECLARATIONS:
        return any(re.match(r"-\w*[iaAn]", word) for word in arguments) or not all(
            map(_ASSIGNMENT.match, dynamic)
        )
    if name in ("[[", "[", "test"):
        has_dynamic_operator = name != "[[" and len(dynamic) > 1 and arguments[:2] == dynamic[:2]
        compares_numbers = name == "[[" and not _COMPARISONS.isdisjoint(arguments)
        return has_dynamic_operator or compares_numbers or "-v" in arguments or "-R" in arguments
    if name == "printf":
        format_index = 2 * (arguments[:1] == ["-v"]) + ("--" in arguments[:3])
        return any(map(_DYNAMIC.search, arguments[: format_index + 1]))
    return name == "let" or (name in _NAME_BUILTINS and bool(dynamic))
