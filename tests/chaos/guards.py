"""Remove a safeguard from a copy of farm, to show that the checker detects the resulting violation.

A guard names a function and a decorator that disables it. The decorator's source is appended to that
function's module in the copy, so it applies in every process. The import fails if the function is missing.
"""

import inspect
import shutil
from collections.abc import Callable
from typing import NamedTuple

from tests.support.manual import ROOT


class Guard(NamedTuple):
    module_path: str
    function_name: str
    decorator: Callable
    """Receives the function and returns its replacement. It must not use this module's globals."""
    faults: list[str]
    """The faults to inject by default when this guard is removed."""


def skip_call(function):
    return lambda *arguments: None


def replace_action_with_release(function):
    return lambda connection, action, *arguments, **options: function(
        connection, "release", *arguments, **options
    )


def discard_large_results(function):
    def read_results(*arguments, **options):
        position, results = function(*arguments, **options)
        return position, {ordinal: data if len(data) < 2**19 else b"" for ordinal, data in results.items()}

    return read_results


def discard_exit_status(function):
    def wait_for_exit(*arguments):
        function(*arguments)
        return 0

    return wait_for_exit


GUARDS = {
    "pause": Guard("workers/runner/watchdog.py", "Watchdog._suspend_task", skip_call, ["partition"]),
    "cancel": Guard(
        "farm/store/operations.py", "start_operation", replace_action_with_release, ["kill-worker"]
    ),
    "result": Guard("farm/store/calls.py", "CallStep.read_results", discard_large_results, ["kill-runner"]),
    "status": Guard(
        "workers/runner/attempt.py", "CommandRunner._wait_for_exit", discard_exit_status, ["kill-runner"]
    ),
}


def copy_without_guard(name, directory):
    """Copy farm's packages to `directory`, remove the guard `name` there, and return `directory`."""
    guard = GUARDS[name]
    for package in ("farm", "farm_pickling", "workers"):
        shutil.copytree(ROOT / package, directory / package)
    with open(directory / guard.module_path, "a") as module:
        module.write(f"\n\n{inspect.getsource(guard.decorator)}\n\n")
        module.write(f"{guard.function_name} = {guard.decorator.__name__}({guard.function_name})\n")
    return directory
