"""The `farm` command: a thin layer over `farm.Client`. `commands.py` has the table of commands."""

import atexit
import gc
import io
import os
import sys
lazy from collections.abc import Sequence
lazy from contextlib import suppress
lazy from typing import NoReturn

# All other imports are lazy, so that none is resolved before `isolate_imports` has run.
from farm.isolation import isolate_imports
lazy from farm.cli.commands import build_application
lazy from farm.cli.messages import report_error
lazy from farm.dialects import commands as dialect_commands

# Importing creates many objects but no garbage, so a short command should never run the collector.
_GC_THRESHOLD = 100_000


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Run one command and exit with its code."""
    isolate_imports(list(sys.argv[1:] if args is None else args))
    gc.set_threshold(_GC_THRESHOLD)
    exit_code = 1
    # Being registered first, this runs after all other exit handlers, and skips the interpreter's slow
    # finalization.
    atexit.register(lambda: os._exit(exit_code))
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # The caller has closed it, as with `>&-`.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name that is not UTF-8 is written as its original bytes.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        exit_code = _run_command(args)
    except SystemExit as exit_request:
        exit_code = int(exit_request.code or 0)
    finally:
        for stream in (sys.stdout, sys.stderr):
            # A write error has already been reported.
            with suppress(OSError):
                stream.flush()
    sys.exit(exit_code)


def _run_command(args: Sequence[str] | None) -> int:
    try:
        name, *arguments = (sys.argv[1:] if args is None else args) or [""]
        # Other schedulers' commands parse their own arguments, and skip importing Typer to start faster.
        if name in dialect_commands.COMMANDS and not (name in ("qsub", "sbatch") and arguments == ["--help"]):
            return dialect_commands.run_command(name, arguments)

        return int(build_application().main(args, prog_name="farm", standalone_mode=False) or 0)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get("FARM_DEBUG"):
            raise

        return report_error(error)
