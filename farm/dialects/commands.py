"""Dispatch other schedulers' commands. They start without importing Typer, which is slow to load."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from farm.errors import BROKEN_PIPE_EXIT_CODE, FarmError, UnreachableError
lazy from farm.dialects.syntax import HelpRequestedError, UsageError, VerbatimError
lazy from farm.display.text import escape_control_characters

# Each command maps to "module:function" under farm.dialects. The function takes the command-line arguments
# and returns the exit code.
_QSUB_FAMILY = {
    "qsub": "detection:qsub",
    "qstat": "detection:qstat",
    "qdel": "gridengine.control:qdel",
    "qhold": "gridengine.control:qhold",
    "qrls": "gridengine.control:qrls",
    "qalter": "gridengine.control:qalter",
    "qmod": "gridengine.control:qmod",
    "qacct": "gridengine.accounting:qacct",
    "qhost": "gridengine.hosts:qhost",
    "qconf": "gridengine.hosts:qconf",
    "qselect": "pbs.select:qselect",
    "pbsnodes": "pbs.nodes:pbsnodes",
}
_SLURM_FAMILY = {
    "sbatch": "slurm.submit:sbatch",
    "srun": "slurm.srun:srun",
    "squeue": "slurm.status:squeue",
    "sacct": "slurm.accounting:sacct",
    "scancel": "slurm.control:scancel",
    "scontrol": "slurm.control:scontrol",
    "sinfo": "slurm.cluster:sinfo",
    "sacctmgr": "slurm.cluster:sacctmgr",
    "sshare": "slurm.cluster:sshare",
}
COMMANDS = _QSUB_FAMILY | _SLURM_FAMILY
SLURM_VERSION, PBS_RELEASE = "22.05.8", "19.1.3"
PBS_VERSION = f"pbs_version = {PBS_RELEASE} (farm)"


def run_command(name: str, args: Sequence[str]) -> int:
    """Run the command `name` and return its exit code. Errors use its scheduler's format and codes."""
    module, function = COMMANDS[name].split(":")
    is_slurm = name in _SLURM_FAMILY
    if is_slurm and args and args[0] in ("--version", "-V"):
        print("slurm", SLURM_VERSION)
        return 0
    try:
        exit_code = int(getattr(import_module(f"farm.dialects.{module}"), function)(list(args)))
        sys.stdout.flush()
        return exit_code
    except BrokenPipeError:
        return BROKEN_PIPE_EXIT_CODE
    except HelpRequestedError as help_text:
        # Client programs detect Grid Engine from the first line of `qstat -help`.
        print(f"farm's {name}" if is_slurm else f"SGE 8.1.9 (farm's {name})", help_text, sep="\n")
        return 0
    except VerbatimError as error:
        message, exit_code = str(error), error.exit_code
    except UsageError as error:
        message = f'{name}: {error}\nTry "{name} --help" for more information'
        exit_code = 255 if name in ("sbatch", "srun") else 1 if is_slurm else 2
    except UnreachableError as error:
        # The exit code must not be 1, which callers of qstat interpret as "the job has finished". Some
        # callers also search the message for `qmaster`.
        summary = "Unable to contact slurm controller" if is_slurm else "unable to contact qmaster"
        message, exit_code = f"{name}: error: {summary}: {error}", error.exit_code
    except FarmError as error:
        message, exit_code = f"{name}: error: {error}", 1
    print_error(message)
    return exit_code


def print_error(message: str) -> None:
    """Write `message` to stderr, with control characters other than newlines escaped."""
    print("\n".join(map(escape_control_characters, message.split("\n"))), file=sys.stderr)


def print_notice(message: str) -> None:
    """Write `message` to stderr only if it is a terminal.

    Some programs parse the entire output of a submission as the job id.
    """
    if os.isatty(2):
        print_error(f"farm: {message}")
