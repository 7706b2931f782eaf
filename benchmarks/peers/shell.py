"""xargs and GNU parallel. Both exit with 0 only if every command ran and succeeded."""

import subprocess

from benchmarks.bench import Stopwatch


def time_xargs(program: str, count: int, slots: int, *, with_argument: bool = False) -> float:
    """Return the seconds that xargs takes to run `program` `count` times.

    Given an argument, as with the usual -n1, /bin/true also spends time on its locale.
    """
    return _time_command(["xargs", f"-P{slots}", "-n1" if with_argument else "-I{}", program], count)


def time_parallel(program: str, count: int, slots: int) -> float:
    """Return the seconds that GNU parallel takes to run `program` `count` times."""
    return _time_command(["parallel", "--plain", f"-j{slots}", "-N0", program], count)


def _time_command(command: list[str], count: int) -> float:
    lines = b"x\n" * count
    with Stopwatch() as stopwatch:
        subprocess.run(command, input=lines, capture_output=True, check=True)
    return stopwatch.seconds
