"""Accumulate the translated options of a submission and build a JobSpec from them."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from farm.dialects import prologue
from farm.dialects.commands import COMMANDS
from farm.dialects.notes import GROUP_NOTE, MEMORY_NOTES, QUEUE_GROUP, compute_memory
from farm.dialects.patterns import (
    PathPattern,
    PathVariable,
    is_completed_on_node,
    merge_literals,
    to_placeholder_text,
    to_shell_word,
)
from farm.dialects.prologue import PROLOGUE_VARIABLE
from farm.dialects.script import PREFIXES, Script
from farm.dialects.syntax import combine_errors
from farm.errors import InputError
from farm.model import limits
from farm.model.command.placeholders import escape_placeholders
from farm.model.job.options import parse_options
from farm.model.job.spec import JobSpec, merge_options, parse_command
from farm.model.records import IGNORED_LABEL
from farm.model.sweep.indices import IndexSet
from farm.model.values import quote_value

# A quote that follows a letter or digit, as in 5', does not start a quoted string.
_ASSIGNMENT = re.compile(r"""(?:(?<!\w)(?:"[^"]*"|'[^']*')|[^,])+""")
_LOGIN_OPTION = re.compile("--login|-[a-z]*l[a-z]*")
_MAX_IGNORED_LENGTH = 4000
_MAX_PATH_LENGTH = 4096


def make_ignored_label(ignored: Iterable[str]) -> dict[str, str]:
    """Return the `ignored` label that lists the ignored options, or no label if there are none."""
    text = "; ".join(dict.fromkeys(ignored))[:_MAX_IGNORED_LENGTH]
    return {IGNORED_LABEL: text} if text else {}


def split_variables(*lists: str) -> list[str]:
    """Split variable lists such as `A="1,2",B` at the commas that are not quoted."""
    return [item.strip() for text in lists for item in _ASSIGNMENT.findall(text)]


@dataclass
class JobBuilder:
    """The state of one translation.

    `options` holds unparsed farm options. In all other fields, braces are literal text and not placeholders.
    """

    dialect: str
    script: Script = field(default_factory=lambda: Script(b""))
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Options given to `farm submit`, which take precedence over the dialect's."""
    arguments: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    """See `farm.dialects.notes`. Labels belong to the job, whereas notes change with each step revision."""
    ignored: list[str] = field(default_factory=list)
    array: IndexSet | None = None
    directory: str = "."
    streams: dict[str, PathPattern] = field(default_factory=dict)
    interpreter: list[str] = field(default_factory=list)
    login: bool = False
    """Run the job in a login shell."""
    profiles: bool = False
    """Source the login profiles, but keep the job's own directory and variables."""
    env: dict[str, str] = field(default_factory=dict)
    runtime_env: dict[str, str] = field(default_factory=dict)
    """Variables whose values are shell expressions that the node expands. Never put user text here."""
    prologue: list[str] = field(default_factory=list)
    memory: dict[str, int] = field(default_factory=dict)
    errors: list[InputError] | None = None
    """The deferred errors. It is None outside `report_errors`, where every error is raised immediately."""

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        """Raise all errors that the block defers or raises as one, so that a user can fix them together."""
        self.errors = errors = []
        try:
            yield
        except InputError as error:
            errors.append(error)
        self.errors = None
        if errors:
            raise combine_errors(errors)

    @contextmanager
    def defer_errors(self) -> Iterator[None]:
        """Record an InputError that ends the block, and continue the translation after the block."""
        try:
            yield
        except InputError as error:
            self.add_errors([error])

    def add_errors(self, errors: list[InputError]) -> None:
        """Record `errors` for `report_errors`."""
        if self.errors is not None:
            self.errors += errors
        elif errors:
            raise combine_errors(errors)

    @property
    def queue(self) -> str | None:
        """The first queue name, if any."""
        return self.notes.get("queue", "").partition(",")[0] or None

    def append_option(self, option: str, *values: object) -> None:
        """Append `values` to a repeatable option."""
        self.options.setdefault(option, []).extend(values)

    def require_any_group(self, names: Iterable[str], source: str | None = None) -> None:
        """Require a node in any of the groups `names`. A later change with the same `source` replaces it."""
        if clause := "|".join(sorted(set(names))):
            self.append_option("group", clause)
        if source:
            self.notes[GROUP_NOTE + source] = clause

    def require_memory(self, size: int, *, per_cpu: bool = False) -> None:
        """Record a memory request. The largest request of each kind applies."""
        kind = MEMORY_NOTES[per_cpu]
        self.memory[kind] = max(self.memory.get(kind, 0), size)

    def set_priority(self, number: int) -> None:
        """Set the priority, clamped to farm's range."""
        self.options["priority"] = max(-limits.PRIORITY, min(number, limits.PRIORITY))

    def set_name(self, name: str) -> str:
        """Set the job name, unless `overrides` has one, and return the effective name."""
        self.options["name"] = name = self.overrides.get("name") or name[: limits.NAME_LENGTH]
        return name

    def set_array(self, array: IndexSet | None) -> IndexSet | None:
        """Set the array indices, unless `overrides` has some, and return the effective indices."""
        override = self.overrides.get("array")
        self.array = array if override is None else IndexSet.parse(override)
        return self.array

    def pass_variables(self, items: Iterable[str]) -> None:
        """Set variables from `NAME=VALUE` items. A bare name takes the submitter's value."""
        for item in items:
            name, equals, value = item.partition("=")
            if not name:
                raise InputError(f"{quote_value(item)} names no variable; write NAME=VALUE")
            if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
                value = value[1:-1]
            self.env[name] = value if equals else os.environ.get(name, "")

    def export_path(self, name: str, pattern: PathPattern) -> None:
        """Export the variable `name` on the node, set to the absolute form of `pattern`."""
        directory = "" if str(merge_literals(pattern)[0]).startswith("/") else '"$PWD"/'
        self.prologue.append(f"export {name}={directory}{to_shell_word(pattern)}")

    def get_override(self, option: str) -> Any:
        """Return the parsed value of `option` in `overrides`, or None."""
        return parse_options({option: self.overrides.get(option)}).get(option)

    def get_scheduling_options(self) -> dict[str, Any]:
        """Return `options` together with the notes and the total memory request."""
        cpus = self.get_override("cpus") or parse_options({"cpus": self.options.get("cpus", 1)})["cpus"]
        memory = compute_memory(self.memory, cpus)
        notes = self.notes | {kind: str(size) for kind, size in self.memory.items() if size}
        amounts = {"mem": memory, "mem_per_cpu": self.memory.get("mem_per_cpu")}
        return self.options | {"notes": notes} | {name: size for name, size in amounts.items() if size}

    def build_spec(self) -> JobSpec:
        """Validate the accumulated state and return the job specification."""
        if b"\0" in self.script.content.partition(b"\n")[0]:
            raise InputError(f"{self.script.path or 'the script'} is not UTF-8 text; save it as UTF-8")
        for pattern in ([self.directory], *self.streams.values()):
            if len(path := to_placeholder_text(pattern)) > _MAX_PATH_LENGTH:
                raise InputError(f"{quote_value(path)} is too long for a path; give a shorter one")
        is_sweep = self.array is not None or any(
            map(self.overrides.get, ("grid", "glob", "each", "group_by"))
        )
        escape_literal: Callable[[str], str] = escape_placeholders if is_sweep else str
        paths = self._configure_streams(is_sweep=is_sweep)
        self.notes.setdefault(QUEUE_GROUP, "")
        options = (
            self.get_scheduling_options()
            | {"array": self.array, "cwd": escape_placeholders(self.directory)}
            | paths
        )
        lines, interpreter = self._prepare_shell()
        lines += [f'export {name}="{value}"' for name, value in self.runtime_env.items()]
        env = self.env | {
            PROLOGUE_VARIABLE: "\n".join([f"unset {PROLOGUE_VARIABLE}", *lines, *self.prologue, 'exec "$@"'])
        }
        options |= {
            "script_text": self.script.content,
            "script": self.script.path,
            "interpreter": [
                "bash",
                "-lc" if self.login else "-c",
                f'eval "${PROLOGUE_VARIABLE}"',
                "farm",
                *interpreter,
            ],
            "env": {name: escape_literal(value) for name, value in env.items()},
            "labels": self._build_labels(),
        }
        dialect_options = parse_options(options) | parse_command(
            [escape_literal(word) for word in self.arguments]
        )
        if self.overrides.get("stderr"):
            dialect_options.pop("merge_stderr", None)
        if self.overrides.get("merge_stderr"):
            dialect_options.pop("stderr", None)
        overrides = {
            name: value for name, value in self.overrides.items() if name not in ("interpreter", "command")
        }
        return JobSpec.from_parsed_options(
            merge_options(
                dialect_options, parse_options(overrides) | parse_command(self.overrides.get("command"))
            ),
            None,
        )

    def _build_labels(self) -> dict[str, str]:
        dialects = self.script.detect_dialects(anywhere=True)
        foreign_directives = [f"{PREFIXES[name]} lines" for name in dialects if name != self.dialect]
        return {"dialect": self.dialect} | self.labels | make_ignored_label(self.ignored + foreign_directives)

    def _configure_streams(self, *, is_sweep: bool) -> dict[str, str]:
        """Return the stream path options. The prologue opens those that the model cannot express."""
        paths = {}
        for stream, pattern in self.streams.items():
            if self.overrides.get(stream):
                continue
            if not is_completed_on_node(pattern):
                paths[stream] = to_placeholder_text(pattern)
                continue
            self.notes[stream] = to_placeholder_text(pattern)
            is_private = not is_sweep or any(
                isinstance(part, PathVariable) and part.name == "index" for part in pattern
            )
            self.prologue += prologue.build_redirect_lines(
                stream,
                pattern,
                merged=bool(stream == "stdout" and self.options.get("merge_stderr")),
                truncate=is_private and not (self.options.get("append") or self.overrides.get("append")),
            )
        return paths

    def _prepare_shell(self) -> tuple[list[str], list[str]]:
        """Return the first lines of the prologue and the script's interpreter command."""
        args = (
            self.get_override("interpreter") or self.interpreter or self.script.get_interpreter() or ["bash"]
        )
        if uses_modules := self.script.calls_module():
            self.profiles = self.profiles or "BASH_FUNC_module%%" not in os.environ
            self.env = prologue.get_module_variables() | self.env
        prefer_submitter_path = "PATH" in self.env or not self.options.get("clean_env")
        # Remove an inherited shim directory, or PATH would grow with each job that submits a successor.
        path, shim_entry_count = prologue.SHIM_PATH_ENTRY.subn(
            "", self.env.get("PATH", os.environ.get("PATH", os.defpath))
        )
        if shim_entry_count:
            self.env["PATH"] = path
        lines = []
        if self.login or self.profiles:
            lines += prologue.build_profile_lines(
                path, prefer_submitter_path=prefer_submitter_path, source_profiles=not self.login
            )
        commands = [name for name in COMMANDS if self.script.mentions_command(name)]
        # Shims are also defined as functions only if PATH may be reset: a function that runs in the
        # background adds a subshell, so `$!` is not the command's process id.
        may_reset_path = commands and (self.script.resets_path() or any(map(_LOGIN_OPTION.fullmatch, args)))
        if commands:
            lines += prologue.build_shim_lines(commands if may_reset_path else [])
        # Only bash imports functions from the environment. Other shells must read their own profiles.
        shell = os.path.basename(args[-1] if os.path.basename(args[0]) == "env" else args[0])
        if shell == "sh" and (uses_modules or may_reset_path):
            args = ["bash", "--posix", *(args[1:] if args[0].endswith("sh") else ())]
        elif shell in ("zsh", "ksh") and uses_modules:
            args = [*args, "-l"]
        return lines, args
