"""Report the exception that ended a command."""

from farm.cli.declaration import UsageError
from farm.display.warnings import print_warning
from farm.errors import FarmError


def report_error(error: Exception) -> int:
    """Print a short message for `error`, and return the command's exit code."""
    if isinstance(error, FarmError):
        print_warning(str(error))
        return error.exit_code
    if isinstance(error, UsageError):
        command = error.ctx.command_path if error.ctx else "farm"
        print_warning(f"{error.format_message()}\nSee `{command} --help`.")
    elif isinstance(error, OSError):
        prefix = f"{error.filename}: " if error.filename else ""
        print_warning(f"{prefix}{error.strerror or error}")
    else:
        # The message of an unexpected exception may contain secrets, so only its type is printed.
        print_warning(f"internal error ({type(error).__name__}); repeat with FARM_DEBUG=1 to see where")
    return 2
