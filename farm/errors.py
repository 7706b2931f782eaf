"""The errors that farm raises. Each message names the cause and, if there is one, the remedy."""

from typing import ClassVar

BROKEN_PIPE_EXIT_CODE = 141
"""The exit code when the reader of standard output has exited, as if SIGPIPE had ended the command."""

ERROR_TYPES: dict[str, type[FarmError]] = {}
"""The subclasses of FarmError that declare an `error_code`, by that code."""


class FarmError(Exception):
    """The base class of every error that farm raises deliberately."""

    error_code: ClassVar[str] = "error"
    """Identifies the class in the protocol. A subclass without a code of its own is sent as its parent."""
    exit_code = 2
    submitted: tuple[int, ...] = ()
    """The ids of the jobs that `submit_many` created before the store became full or unreachable."""

    def __init_subclass__(cls) -> None:
        if "error_code" in vars(cls):
            ERROR_TYPES[cls.error_code] = cls


class InputError(FarmError, ValueError):
    """An option, file or selector is malformed or exceeds a limit. Nothing was changed."""

    error_code = "invalid_input"


class NotFoundError(FarmError, LookupError):
    """A selector or a node name matches nothing."""

    error_code = "not_found"


class RefusedError(FarmError):
    """The request is well formed, but the farm's state or configuration forbids it."""

    error_code = "refused"


class PermissionDeniedError(RefusedError):
    """On a shared farm, the request needs the job's owner or an administrator."""

    error_code = "permission_denied"


class OutdatedFormatError(RefusedError):
    """The store has an older format, or its migration is incomplete."""

    error_code = "outdated_format"


class TasksRunningError(RefusedError):
    """The store cannot be migrated while a node of an older version is running tasks."""


class UnconfirmedError(FarmError):
    """A cancel, hold or stop is recorded, but an unresponsive node has not confirmed it."""

    error_code = "unconfirmed"
    exit_code = 1


class UnreachableError(FarmError, ConnectionError):
    """The store does not respond."""

    error_code = "unreachable"
    exit_code = 3


class MissingOutputError(UnreachableError):
    """Some output cannot be read, because its node does not respond or its file was deleted."""

    error_code = "missing_output"


class WaitTimeoutError(FarmError, TimeoutError):
    """The timeout of a wait expired. The tasks continue."""

    error_code = "wait_timeout"
    exit_code = 124
