"""Measure farm with default settings and other schedulers, and compare the ratios with the targets."""

import argparse
import compileall
import importlib
import os
import pkgutil
import platform
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks import cases, isolation
from benchmarks.bench import Bench
from farm.embedded.settings import get_user_directory


def _get_title(name: str) -> str:
    return str(importlib.import_module(f"{cases.__name__}.{name}").__doc__).partition("\n")[0]


def _run_case(name: str, quick: bool) -> list[str]:
    """Run one case and return its errors and missed targets."""
    print(f"\n{name}: {_get_title(name)}", flush=True)
    # Use the disk that holds a user's farm. /tmp is often a tmpfs, on which fsync costs nothing.
    cache_directory = get_user_directory("XDG_CACHE_HOME", ".cache")
    cache_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=cache_directory) as directory:
        bench = Bench(Path(directory), quick)
        try:
            importlib.import_module(f"{cases.__name__}.{name}").run_case(bench)
        except Exception:
            traceback.print_exc()
            return [f"{name}: did not finish"]
    return [] if quick else [f"{name}: missed {label}" for label in bench.missed_targets]


def main() -> int:
    case_names = [module.name for module in pkgutil.iter_modules(cases.__path__)]
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help="the cases to run (default: all)")
    parser.add_argument("--quick", action="store_true", help="use tiny sizes, only to test the cases")
    parser.add_argument("--list", action="store_true", help="list the cases")
    parser.add_argument(
        isolation.ISOLATED_OPTION, action="store_true", dest="isolated", help=argparse.SUPPRESS
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in case_names]:
        parser.error(f"unknown case {unknown[0]}; the cases are {', '.join(case_names)}")
    if arguments.list:
        print(*(f"{name:14}{_get_title(name)}" for name in case_names), sep="\n")
        return 0

    if arguments.isolated:
        isolation.configure_namespace()
    else:
        isolation.enter_namespace()
    # Precompile as an installation does. With PYTHONDONTWRITEBYTECODE, every command would compile again.
    for package in "farm", "workers":
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    # Raise KeyboardInterrupt on SIGTERM, so that the context managers stop the farm and the peers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(
        f"{len(os.sched_getaffinity(0))} CPUs, {platform.machine()}, Linux {platform.release()}, "
        f"Python {platform.python_version()}, load {os.getloadavg()[0]:.1f}"
    )
    if arguments.quick:
        print("Quick sizes: start-up dominates, so the targets are not checked.")
    problems = [
        problem for name in arguments.names or case_names for problem in _run_case(name, arguments.quick)
    ]
    if problems:
        print("", *problems, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
