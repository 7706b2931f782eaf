"""The entry point of the `farm` command.

It is outside the package, under a name that nobody else uses, because the PYTHONPATH of a job may hold a
module named `farm`.
"""

import os
import sys

lazy from farm.cli import main as run_command


def main() -> None:
    """Import the `farm` package that is installed beside this file, and run the command."""
    sys.path.insert(0, os.path.dirname(__file__))
    resolved = run_command  # Reading the name performs the import.
    del sys.path[0]
    resolved()
