"""Build a JobSpec from the arguments of `farm submit` or `farm run`."""

import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

from farm.cli.declaration import get_raw_arguments
from farm.cli.options import Options
from farm.cli.selection import connect
from farm.cli.stdin import should_forward_stdin, wait_for_stdin
from farm.display.warnings import print_warning
from farm.errors import InputError
from farm.model.command.descriptors import STDIN_PATH
from farm.model.job.spec import JobSpec
from farm.model.job.sweep_builder import use_sweep_reader
lazy from farm.dialects.detection import load_file
lazy from farm.model.job.job_file import load_job_file

_COMMON_SCRIPT_FLAGS = frozenset(
    ["--seed", "--sample", "--input-file", "--output-file", "--encoding", "--columns", "--sheet"]
)
"""Options of farm that scripts often have too, so they are expected after a script's name."""
CommandArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[--] COMMAND... | SCRIPT [ARGS]... | JOBFILE", show_default=False),
]


def build_job_spec(ctx: typer.Context, arguments: list[str] | None, options: Options) -> JobSpec:
    """Return the job that the command line describes."""
    with use_sweep_reader(lambda selector: connect().read_sweep(selector)):
        return _parse_command_line(ctx, arguments, options)


def _parse_command_line(ctx: typer.Context, arguments: list[str] | None, options: Options) -> JobSpec:
    option_arguments = get_raw_arguments(ctx)[: -len(arguments) if arguments else None]
    if sum(argument.partition("=")[0] == "--array" for argument in option_arguments) > 1:
        raise InputError("--array is given twice; join the ranges, as in 1-10,20, or multiply with --grid")
    script = arguments[:1] if arguments and option_arguments[-1:] != ["--"] else []
    is_job_file = any(path.lower().endswith((".toml", ".xml")) for path in script)
    if should_forward_stdin([*option_arguments, *script]) and "stdin" not in options and not is_job_file:
        wait_for_stdin()
        options = {**options, "stdin": STDIN_PATH}
    if not arguments:
        if not options.keys() & {"shell", "script"}:
            raise InputError(
                "nothing to run; give `-- COMMAND...`, a script, a job file or --shell 'LINE', "
                f"as in `{ctx.command_path} -- echo hello`"
            )
        return JobSpec.single(None, **options)
    if option_arguments[-1:] == ["--"]:
        return JobSpec.single(arguments, **options)
    path, *args = arguments
    path = STDIN_PATH if path == "-" else path
    if "shell" in options:
        raise InputError(f"--shell takes one word, and {path!r} follows it; put the whole line in quotes")
    if "--" in args and not Path(path).exists():
        raise InputError(
            f"{path!r} is neither an option nor a script; an option starts with -- and takes one word, "
            "as in --grid x=1,2"
        )
    if program := _find_program(path):
        spec = JobSpec.single([program, *args], **options)
    else:
        spec = _build_file_spec(Path(path), args, options)
    flags = {flag for parameter in ctx.command.params for flag in parameter.opts if flag.startswith("--")}
    flags -= _COMMON_SCRIPT_FLAGS
    if misplaced_flag := next((flag for arg in args if (flag := arg.partition("=")[0]) in flags), None):
        kind = "command" if program else "script"
        print_warning(
            f"{misplaced_flag} follows the {kind}, so the {kind} gets it; farm's own options go before {path}"
        )
    return spec


def _build_file_spec(path: Path, args: list[str], options: Options) -> JobSpec:
    """Return the job that a script or job file describes. `options` override the file's settings."""
    if path.suffix.lower() == ".toml":
        if args:
            raise InputError(f"a job file takes no arguments; put farm's options before {path}")
        return load_job_file(path, **options)

    return load_file(str(path), args, options) or JobSpec.single(args, **{**options, "script": path})


def _find_program(argument: str) -> str | None:
    """Return the program that `argument` names, or None if it names a script or a job file."""
    path = Path(argument)
    if path.suffix.lower() in (".csv", ".tsv", ".jsonl"):
        raise InputError(f"{argument} is a table, not a script; for a task per row, put --each before it")
    if path.is_file():
        with path.open("rb") as file:
            is_binary = file.read(4) == b"\x7fELF"
        return (argument if "/" in argument else f"./{argument}") if is_binary else None
    if shutil.which(argument):
        return argument
    if path.exists():
        return None
    if len(argument.split()) > 1:
        raise InputError("there is no script of that name; to run a line of shell, use --shell 'LINE'")
    raise InputError(
        f"there is no script, job file or command {argument}; check the name, or if only the nodes have it,"
        f" put -- before it: -- {shlex.quote(argument)} ..."
    )
