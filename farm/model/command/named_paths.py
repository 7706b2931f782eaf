"""List the paths that a task's command names, which `--skip-done` compares.

Any word may be a path, so the list is a superset, and the file system decides which entries exist. The node
and the client must derive the same list from the same invocation.
"""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from shutil import which

from farm.model.command.launch import Invocation, Launch
from farm.model.command.shell_words import SimpleCommand, expand_word, is_pattern, split_commands
from farm.model.limits import SCANNED_SCRIPT_BYTES

PATTERN_PREFIX = "glob:"
"""Marks an entry that is a glob pattern. Every other entry is an absolute path."""

_FRAGMENT = re.compile(r"""[^\s=,:;'"`()<>|&@\[\]{}]+""")
_SHELL_OPTION = re.compile(r"-[a-z]*c")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
SOURCE_SUFFIXES = (".py", ".sh", ".R", ".r", ".pl", ".jl", ".rb", ".js", ".m", ".awk", ".jar")
INDEX_VARIABLES = ("FARM_INDEX", "SLURM_ARRAY_TASK_ID", "SGE_TASK_ID", "PBS_ARRAYID", "PBS_ARRAY_INDEX")
_NO_DIRECTORY_CONTENT = frozenset(["cd", "pushd", "mkdir", "echo", "printf", "test", "[", "[["])
_MAX_DIRECTORIES = 4
_MAX_SHELL_DEPTH = 4


class Role(IntEnum):
    """What the syntax shows about the use of a path. For a path that occurs twice, the greater role wins."""

    FRAGMENT = 0
    """As `ARGUMENT`, but ignored if it is a directory."""
    ARGUMENT = 1
    INPUT = 2
    APPEND = 3
    OUTPUT = 4


_REDIRECTION_ROLES = {"<": Role.INPUT, ">>": Role.APPEND, "&>>": Role.APPEND, "<>": Role.ARGUMENT}


def is_shell(program: str) -> bool:
    """Return True if `program` names a POSIX-like shell."""
    return program.rpartition("/")[2] in ("sh", "bash", "dash", "zsh", "ksh")


def get_shell_script(launch: Launch, script: bytes | None) -> str:
    """Return the scanned part of a submitted `script`, or "" if no shell interprets it."""
    if script and any(map(is_shell, " ".join(launch.interpreter).split())):
        return os.fsdecode(script[:SCANNED_SCRIPT_BYTES])
    return ""


class PathFinder:
    """Find the named paths of the tasks of one step. `environment` is the job's inherited environment."""

    def __init__(self, launch: Launch, script: bytes | None, environment: Mapping[str, str]) -> None:
        self._launch = launch
        self._script_commands = split_commands(get_shell_script(launch, script))
        # The node sets these variables, so the client cannot reproduce a path that contains them.
        self._environment = {
            name: value
            for name, value in environment.items()
            if name != "TMPDIR" and not name.startswith("FARM_")
        }
        self._input_digests = tuple(filter(None, (launch.stdin_digest, *launch.input_digests.values())))
        self._program_varies = "{" in "".join((*launch.command[:1], launch.env.get("PATH", "")))

    def find_paths(self, invocation: Invocation, ordinal: int, index: int) -> dict[str, Role]:
        """Return each absolute path or pattern that the task names, with its role."""
        launch, argv = self._launch, invocation.argv
        collector = _Collector(invocation, index, self._environment)
        if launch.script_digest:
            arguments = argv[len(argv) - len(launch.command) :]
            collector.add_arguments(arguments)
            collector.variables.update((str(number), word) for number, word in enumerate(arguments, 1))
            collector.add_shell_commands(self._script_commands)
        else:
            # A constant program with an absolute path or on PATH is recorded once, at submission.
            if self._program_varies or ("/" in argv[0] and argv[0][0] != "/"):
                collector.add_program(argv[0])
            collector.add_arguments(argv[1:], argv[0])
        for name, value in invocation.env.items():
            collector.add_word(value, Role.FRAGMENT if name in launch.env else Role.ARGUMENT)
        for input_path in invocation.input_files:
            collector.add_path(input_path, Role.INPUT)
        for output_path in invocation.output_files:
            collector.add_path(output_path, Role.OUTPUT)
        if invocation.stdin:
            collector.add_path(invocation.stdin, Role.INPUT)
        for descriptor, path in (1, invocation.stdout), (2, invocation.stderr):
            if path:
                collector.add_path(
                    path, Role.OUTPUT if launch.owns_output(descriptor, ordinal) else Role.APPEND
                )
        # A stored input is compared by its digest, and the path of its copy differs between nodes.
        for digest in self._input_digests:
            collector.paths = {path: role for path, role in collector.paths.items() if digest not in path}
        return collector.paths


class _Collector:
    """The paths of one task, and the shell state that is needed to resolve further words."""

    def __init__(self, invocation: Invocation, index: int, environment: Mapping[str, str]) -> None:
        self.paths: dict[str, Role] = {}
        self.variables: dict[str, str | None] = {}
        """Shell variables. None stands for a value that is known only at run time."""
        self._invocation, self._index, self._environment = invocation, index, environment
        self._directories = [invocation.cwd]
        self._depth = 0

    def _get_variable(self, name: str) -> str | None:
        if name in self.variables:
            return self.variables[name]
        if name in INDEX_VARIABLES:
            return str(self._index)
        if name == "PWD":
            return self._directories[-1]
        return self._invocation.env.get(name, self._environment.get(name))

    def add_path(self, path: str, role: Role, *, pattern: bool = False) -> None:
        if not path.strip("/") or "\0" in path:
            return
        if path[0] == "/" and path.startswith(("/dev/", "/proc/", "/sys/")) and path[:9] != "/dev/shm/":
            return
        # A `cd` may be conditional or in a subshell, so a relative path is tried in each directory.
        for directory in self._directories:
            key = path.removeprefix("./")
            if path[0] != "/":
                key = f"{glob.escape(directory) if pattern else directory}/{key}"
            key = PATTERN_PREFIX + key if pattern else key
            if role >= self.paths.get(key, role):
                self.paths[key] = role

    def add_word(self, word: str, role: Role) -> None:
        """Add `word` and the paths embedded in it, as in `--in=a`, `-ia`, `a,b` and `open("a")`."""
        self.add_path(word, Role.INPUT if word.endswith(SOURCE_SUFFIXES) else role)
        if word.isalnum():
            return
        if "=" in word:
            self.add_path(word.partition("=")[2], role)
        elif word[:1] == "-" and word[1:2] != "-":
            self.add_path(word[2:], Role.FRAGMENT)
        for fragment in _FRAGMENT.findall(word):
            self.add_path(fragment, Role.FRAGMENT)

    def add_program(self, word: str) -> None:
        self.add_path(word if "/" in word else which(word, path=self._get_variable("PATH")) or "", Role.INPUT)

    def add_arguments(self, arguments: Sequence[str], program: str = "") -> None:
        role = Role.FRAGMENT if program in _NO_DIRECTORY_CONTENT else Role.ARGUMENT
        if program == "tee":
            role = Role.OUTPUT if {"-a", "--append"}.isdisjoint(arguments) else Role.APPEND
        after_shell, previous = is_shell(program), ""
        for word in arguments:
            if after_shell and _SHELL_OPTION.fullmatch(previous) and self._depth < _MAX_SHELL_DEPTH:
                self._depth += 1
                self.add_shell_commands(split_commands(word))
                self._depth -= 1
            else:
                self.add_word(word, role)
                after_shell = after_shell or is_shell(word)
            previous = word

    def add_shell_commands(self, commands: Sequence[SimpleCommand]) -> None:
        for command in commands:
            for operator, target in command.redirections:
                for path in self._expand_words([target]):
                    self.add_path(path, _REDIRECTION_ROLES.get(operator, Role.OUTPUT))
            words = list(command.words)
            while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
                value = self.variables[assignment[1]] = expand_word(assignment[2], self._get_variable)
                self.add_word(value or "", Role.FRAGMENT)
                del words[0]
            if not words:
                continue
            program = expand_word(words[0], self._get_variable) or ""
            if "/" in program or (program and "$" in words[0]):
                self.add_program(program)
            arguments = list(self._expand_words(words[1:]))
            self.add_arguments(arguments, program)
            if program in ("cd", "pushd") and arguments and len(self._directories) < _MAX_DIRECTORIES:
                self._directories.append(os.path.join(self._directories[-1], arguments[-1]))

    def _expand_words(self, words: Sequence[str]) -> Iterator[str]:
        """Yield the words whose values are known, and add the glob patterns among them."""
        for word in words:
            if is_pattern(word):
                pattern = expand_word(word, self._get_variable, as_pattern=True)
                self.add_path(pattern or "", Role.ARGUMENT, pattern=True)
            elif (value := expand_word(word, self._get_variable)) is not None:
                yield value
