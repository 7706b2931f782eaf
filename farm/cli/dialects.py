"""`farm shims`, and the help of `farm qsub` and `farm sbatch`, which otherwise run without Typer."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from farm.cli.declaration import with_context_settings
from farm.dialects.commands import COMMANDS
from farm.display.warnings import print_warning
from farm.errors import RefusedError
from farm.isolation import SHIM_MARKER, get_python_flags
lazy from farm.dialects.commands import run_command

_MAX_SHEBANG_LENGTH = 120
CommandArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[OPTIONS] SCRIPT [ARGS]...", show_default=False)
]


def _format_shim(name: str) -> str:
    python, flags = shlex.quote(sys.executable), get_python_flags()
    if python == sys.executable and len(python) <= _MAX_SHEBANG_LENGTH:
        call = f"import sys\nfrom farm.cli import main\nmain([{name!r}, *sys.argv[1:]])"
        return f"#!{python} {flags}\n{SHIM_MARKER}\n{call}\n"
    # This uses bash, because sh may drop exported functions such as `module` from the environment.
    return f'#!/usr/bin/env bash\n{SHIM_MARKER}\nexec {python} {flags} -m farm {name} "$@"\n'


def write_shims(directory: Annotated[Path, typer.Argument(metavar="DIR", show_default=False)]) -> None:
    """Write wrapper scripts for qsub, sbatch and related commands into a directory.

    With the directory on PATH, scripts and tools that call those commands use farm. A file that is not one of
    farm's shims is never replaced.

    Examples:
        farm shims ./shims
    """
    for path in (directory / name for name in COMMANDS):
        if path.is_symlink() or (path.exists() and SHIM_MARKER.encode() not in path.read_bytes()):
            raise RefusedError(f"{path} exists and is not farm's; choose a directory of its own")
    directory.mkdir(parents=True, exist_ok=True)
    for name in COMMANDS:
        shim = directory / name
        shim.write_text(_format_shim(name))
        shim.chmod(0o755)
    quoted_directory = shlex.quote(str(directory.absolute()))
    print_warning(f'wrote {len(COMMANDS)} commands; to use them: export PATH={quoted_directory}:"$PATH"')


@with_context_settings(ignore_unknown_options=True)
def run_qsub(arguments: CommandArguments = None) -> None:
    """Submit a Grid Engine, TORQUE or PBS Pro job.

    `farm qsub -help` lists the options. farm also provides qstat, qdel, qhold, qrls, qalter, qmod, qacct,
    qhost, qconf, qselect and pbsnodes, as in `farm qstat`.

    Examples:
        farm qsub -cwd -t 1-10 -b y echo hello
    """
    _run_dialect_command("qsub", arguments)


@with_context_settings(ignore_unknown_options=True)
def run_sbatch(arguments: CommandArguments = None) -> None:
    """Submit a Slurm job.

    `farm sbatch -help` lists the options. farm also provides squeue, scancel, sacct, sinfo, scontrol and,
    inside a job, srun, as in `farm squeue`.

    Examples:
        farm sbatch --array 1-10 --wrap 'echo hello'
    """
    _run_dialect_command("sbatch", arguments)


def _run_dialect_command(name: str, arguments: list[str] | None) -> None:
    raise typer.Exit(run_command(name, arguments or []))
