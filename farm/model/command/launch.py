"""A step's command, and its expansion into each task's arguments, directory, environment and files."""

import os
import shlex
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, NamedTuple, TypedDict
lazy from pathlib import PurePath

from farm.errors import InputError
from farm.model import limits
from farm.model.command.descriptors import replace_path
from farm.model.command.placeholders import (
    Segment,
    Values,
    compile_segments,
    get_placeholders,
    split_placeholders,
)
from farm.model.command.template import CommandTemplate
from farm.model.sweep.product import Sweep
from farm.model.units import format_size
from farm.model.values import count_bytes
lazy from farm.model.command.list_words import find_list_placeholder, make_list_error, split_rows

SHELL = ("bash", "-o", "pipefail", "-c")
_INTERPRETERS_BY_EXTENSION = {".py": "python3", ".r": "Rscript", ".pl": "perl", ".jl": "julia", ".rb": "ruby"}
_BOM = "\ufeff".encode()


class CallSettings(TypedDict):
    """What a node needs in order to start an interpreter for an Executor's calls."""

    token: str
    """Identifies the Executor that submits the calls."""
    python: str
    """The submitter's Python version."""
    path: list[str]
    """The submitter's import path."""
    initializer: bool


class Invocation(NamedTuple):
    """One task's command. `env` holds only the additions to the job's environment. Paths are absolute."""

    argv: list[str]
    cwd: str
    env: dict[str, str]
    stdin: str | None
    stdout: str | None
    stderr: str | None
    input_files: tuple[str, ...] = ()
    output_files: tuple[str, ...] = ()


@dataclass(slots=True)
class Launch:
    """A command, a shell line, or a script with `command` as its arguments, before placeholder expansion."""

    origin: str
    """The submitter's working directory. Braces in it are not placeholders."""
    command: tuple[str, ...] = ()
    shell: str | None = None
    script: bytes | None = field(default=None, repr=False)
    """None after `from_dict`, because the store keeps the content separately under `script_digest`."""
    script_digest: str | None = None
    script_name: str | None = None
    interpreter: tuple[str, ...] = ()
    directory: str | None = None
    """`--cwd` as given."""
    env: dict[str, str] = field(default_factory=dict, repr=False)
    clean_env: bool = False
    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    merge_stderr: bool = False
    tmpdir: bool = False
    own_stdout: bool = False
    """Each task has its own file, truncated on each attempt, unless `shared_stdout` lists the task."""
    own_stderr: bool = False
    shared_stdout: tuple[int, ...] = ()
    """The ascending ordinals of the tasks whose paths collide although `own_stdout` is set."""
    shared_stderr: tuple[int, ...] = ()
    stdin_digest: str | None = None
    """The digest of the stored data that replaces `stdin`, if the submitter read it from a descriptor."""
    input_digests: dict[str, str] = field(default_factory=dict)
    """The digest of the stored data for each descriptor path in `command` and `env`."""
    names: tuple[str, ...] | None = None
    """The sweep's parameter names, or None if there is no sweep and the command is used verbatim."""
    calls: CallSettings | None = field(default=None, repr=False)
    """Set for a step of Python calls, whose `command` is an interpreter."""
    list_names: tuple[str, ...] = ()
    """The subset of `names` whose values have one item for each row of a `--group-by` group."""
    input_files: tuple[str, ...] = ()
    output_files: tuple[str, ...] = ()

    @classmethod
    def from_options(cls, options: Mapping[str, Any], origin: str, sweep: Sweep) -> Launch:
        """Build and validate a launch from parsed `options`, in which `command` is the argument list."""
        launch = cls(
            origin,
            tuple(options.get("command", ())),
            options.get("shell"),
            directory=options.get("cwd"),
            env=options.get("env", {}),
            clean_env=options.get("clean_env", False),
            stdin=options.get("stdin"),
            stdout=options.get("stdout"),
            stderr=options.get("stderr"),
            merge_stderr=options.get("merge_stderr", False),
            tmpdir=options.get("tmpdir", False),
            names=sweep.names if sweep.is_sweep else None,
            list_names=sweep.list_names,
            input_files=tuple(options.get("input_file", ())),
            output_files=tuple(options.get("output_file", ())),
        )
        if "script" in options or "script_text" in options:
            launch._load_script(options)
        elif "interpreter" in options:
            raise InputError("--interpreter needs a script; give one, or put the program in the command")
        if launch.stdout and launch.stderr and PurePath(launch.stderr) == PurePath(launch.stdout):
            launch.stderr, launch.merge_stderr = None, True
        launch._validate_options(sweep)
        return launch

    @property
    def cwd(self) -> str:
        """The tasks' working directory, which may contain placeholders."""
        return _join_path(self.origin, self.directory) if self.directory else self.origin

    @property
    def text(self) -> str:
        """The command as one line for display."""
        if self.shell is not None:
            return self.shell
        words = (self.script_name or "script", *self.command) if self.script_digest else self.command
        without_braces = str.maketrans("{}", "__")
        return " ".join(
            word
            if shlex.quote(word.translate(without_braces)) == word.translate(without_braces)
            else shlex.quote(word)
            for word in words
        )

    def owns_output(self, descriptor: int, ordinal: int) -> bool:
        """Return True if the task's stdout (1) or stderr (2) goes to a file that no other task writes to."""
        own, shared = (
            (self.own_stdout, self.shared_stdout)
            if descriptor == 1
            else (self.own_stderr, self.shared_stderr)
        )
        index = bisect_left(shared, ordinal)
        return own and shared[index : index + 1] != (ordinal,)

    def select_subset(self, ordinals: Sequence[int]) -> Launch:
        """Return this launch for `Sweep.select_subset(ordinals)`. Files that were shared stay shared."""
        stdout, stderr = (
            tuple(position for position, ordinal in enumerate(ordinals) if ordinal in shared)
            for shared in (set(self.shared_stdout), set(self.shared_stderr))
        )
        return replace(self, shared_stdout=stdout, shared_stderr=stderr)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, which omits the script's content."""
        values = ((name, getattr(self, name)) for name in self.__slots__ if name != "script")
        data = {name: list(value) if isinstance(value, tuple) else value for name, value in values}
        # Omitting these when empty keeps the digest of a stored job, which `--key` compares.
        for name in (
            "shared_stdout",
            "shared_stderr",
            "stdin_digest",
            "input_digests",
            "list_names",
            "input_files",
            "output_files",
        ):
            if not data[name]:
                del data[name]
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Launch:
        """Invert `to_dict`."""
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in data.items()
        }
        return cls(**values)

    def compile_invocation(
        self, job: int, script_path: str | None = None, input_prefix: str = "stored-input-"
    ) -> Callable[[int, Mapping[str, str]], Invocation]:
        """Compile a function from a task's index and parameters to its invocation.

        The path of a stored input is `input_prefix` followed by its digest.
        """
        words, names = self._get_argv(), self.names
        command = None if names is None else CommandTemplate(words, names, self.list_names).render
        # The node chooses the script's path, so it is not searched for placeholders.
        script_argv = (
            [*self.interpreter, script_path or self.script_name or "script"] if self.script_digest else []
        )
        variables = [
            (name, compile_segments(self._split_placeholders(value))) for name, value in self.env.items()
        ]
        exported = [(name, "FARM_PARAM_" + name) for name in names or ()]
        directory = self.compile_directory(self.directory)
        stdin, stdout, stderr = (
            self.compile_file_path(path) for path in (self.stdin, self.stdout, self.stderr)
        )
        job_text = str(job)
        input_files, output_files = map(self._compile_declared_files, (self.input_files, self.output_files))

        def expand(index: int, params: Mapping[str, str]) -> Invocation:
            values = {**params, "index": str(index), "job": job_text}
            env = {variable: params[name] for name, variable in exported}
            for name, render in variables:
                env[name] = render(values)
            return Invocation(
                script_argv + (command(values) if command else words),
                directory(values),
                env,
                stdin(values) if stdin else None,
                stdout(values) if stdout else None,
                stderr(values) if stderr else None,
                input_files(values) if input_files else (),
                output_files(values) if output_files else (),
            )

        if not (self.stdin_digest or self.input_digests):
            return expand
        paths = {path: input_prefix + digest for path, digest in self.input_digests.items()}

        def expand_with_inputs(index: int, params: Mapping[str, str]) -> Invocation:
            invocation = expand(index, params)
            return invocation._replace(
                argv=[replace_path(word, paths) for word in invocation.argv],
                env={name: replace_path(value, paths) for name, value in invocation.env.items()},
                stdin=input_prefix + self.stdin_digest if self.stdin_digest else invocation.stdin,
            )

        return expand_with_inputs

    def split_path(self, path: str) -> list[Segment]:
        """Split `path` at its placeholders. `{job}` and `{index}` apply to paths even without a sweep."""
        return split_placeholders(path, self.names or ())

    def compile_directory(self, directory: str | None) -> Callable[[Values], str]:
        """Compile a function from a task's values to the absolute path of `directory`."""
        origin = self.origin
        if directory is None:
            return lambda values: origin
        segments = self.split_path(directory)
        render = compile_segments(segments)
        if get_placeholders(segments):
            return lambda values: _join_path(origin, render(values))
        constant = _join_path(origin, render({}))
        return lambda values: constant

    def compile_file_path(self, path: str | None) -> Callable[[Values], str] | None:
        """Compile a function from a task's values to `path`, resolved against its directory."""
        if path is None:
            return None
        directory, render = self.compile_directory(self.directory), compile_segments(self.split_path(path))
        return lambda values: _join_path(directory(values), render(values))

    def resolve_path(self, path: str, job: int, index: int, params: Mapping[str, str]) -> str:
        """Return the absolute `path` for one task, without the cost of compiling the command."""
        values = {**params, "index": str(index), "job": str(job)}
        return _join_path(
            self.compile_directory(self.directory)(values), compile_segments(self.split_path(path))(values)
        )

    def _compile_declared_files(self, paths: tuple[str, ...]) -> Callable[[Values], tuple[str, ...]] | None:
        """Compile a function from a task's values to `paths`, expanded for each row of its group."""
        if not paths:
            return None
        resolvers, list_names = list(filter(None, map(self.compile_file_path, paths))), self.list_names

        def resolve_paths(values: Values) -> tuple[str, ...]:
            rows = split_rows(values, list_names) if list_names else [values]
            return tuple(dict.fromkeys(resolve(row) for resolve in resolvers for row in rows))

        return resolve_paths

    def _get_argv(self) -> list[str]:
        return list(self.command) if self.shell is None else [*SHELL, self.shell]

    def _split_placeholders(self, text: str) -> list[Segment]:
        return [text] if self.names is None else split_placeholders(text, self.names)

    def _load_script(self, options: Mapping[str, Any]) -> None:
        """Read and validate the script, and set the `script*` and `interpreter` fields."""
        path = options.get("script")
        script = options["script_text"] if "script_text" in options else _read_script(options["script"])
        label = path or "the script"
        if len(script) > limits.SCRIPT_BYTES:
            raise InputError(
                f"{label} is over {format_size(limits.SCRIPT_BYTES)}; put -- before it to run it in place"
            )
        first_line = script.partition(b"\n")[0].removeprefix(_BOM)
        if b"\0" in first_line:
            raise InputError(
                f"{label} is not UTF-8 text; save it as UTF-8, or put -- before a program to run it in place"
            )
        # As in the kernel, all that follows the interpreter on the #! line is one argument.
        shebang_words = (
            os.fsdecode(first_line[2:]).strip().split(None, 1) if first_line.startswith(b"#!") else []
        )
        self.interpreter = tuple(
            options.get("interpreter") or shebang_words or [_get_default_interpreter(label)]
        )
        is_windows_text = first_line.endswith(b"\r") or script.startswith(_BOM)
        if is_windows_text and any(os.path.basename(word).endswith("sh") for word in self.interpreter):
            raise InputError(
                f"{label} has Windows line endings or a byte-order mark; convert it with dos2unix"
            )
        self.script, self.script_digest, self.script_name = script, sha256(script).hexdigest(), path

    def _validate_options(self, sweep: Sweep) -> None:
        if self.shell is not None and (self.command or self.script_digest):
            raise InputError("--shell cannot be combined with a command or a script; give only one of them")
        if self.shell is None and not self.script_digest and not (self.command and self.command[0]):
            raise InputError("there is nothing to run; give a command after --, a script, or --shell LINE")
        if self.merge_stderr and self.stderr is not None:
            raise InputError("--merge-stderr cannot be combined with --stderr; give only one of them")
        words = self._get_argv()
        sizes = [count_bytes(text) for text in (*words, *map("=".join, self.env.items()))]
        if max(sizes, default=0) > limits.WORD_BYTES or sum(sizes) > limits.COMMAND_BYTES:
            raise InputError(
                f"the command and --env are over {format_size(limits.COMMAND_BYTES)}, or one word is over "
                f"{format_size(limits.WORD_BYTES)}; pass long values in a file"
            )
        if self.names is not None:
            CommandTemplate(words, self.names, self.list_names).check(
                sweep, self.env, filter(None, (self.directory, self.stdin))
            )
        for value in self.env.values():
            self._split_placeholders(value)
        for path in filter(None, (self.directory, self.stdin, self.stdout, self.stderr)):
            segments = self.split_path(path)
            if self.list_names and (placeholder := find_list_placeholder(segments, self.list_names)):
                raise make_list_error(placeholder, "--cwd, --stdin, --stdout or --stderr")
        for path in (*self.input_files, *self.output_files):
            self.split_path(path)


def _join_path(directory: str, path: str) -> str:
    """Join `path` to `directory` without resolving `..`, whose target depends on the node's symlinks."""
    return (
        directory
        if path == "."
        else os.path.join(directory, path.removeprefix("./") if path[:3] != ".//" else path)
    )


def _get_default_interpreter(path: str) -> str:
    """Return "bash" for a script without a #! line, unless its extension indicates another language."""
    if interpreter := _INTERPRETERS_BY_EXTENSION.get(os.path.splitext(path)[1].lower()):
        raise InputError(
            f"{path} has no #! line, so bash would run it; add one, or --interpreter {interpreter}"
        )
    return "bash"


def _read_script(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(limits.SCRIPT_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"cannot read the script {path}: {error.strerror}; to run a command, put -- before it"
        ) from None
