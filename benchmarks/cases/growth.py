"""Each command at a large size and at a tenth of it: jobs, tasks, nodes, environment and output"""

import contextlib
import subprocess
from collections.abc import Callable, Iterator

from benchmarks.bench import TRUE_PROGRAM, Bench, Stopwatch, require
from benchmarks.claimants import Claimants
from benchmarks.farms import FARM_PROGRAM, Farm, start_farm

# Linear growth for ten times the input, plus 25% for noise.
MAX_GROWTH_RATIO = 12.5
Timings = Iterator[tuple[str, float]]


def _time_commands(farm: Farm, *lines: str, **variables: str) -> Timings:
    for line in lines:
        with Stopwatch() as stopwatch:
            process = subprocess.run(
                [FARM_PROGRAM, *line.split()],
                env=farm.environment | variables,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            )
        require(process.returncode == 0, f"farm {line} succeeds: {process.stderr!r}")
        yield line.partition(" --array")[0].partition(" -- ")[0], stopwatch.seconds


def _time_many_jobs(farm: Farm, count: int) -> Timings:
    with Stopwatch() as stopwatch:
        for number in range(count):
            farm.client.submit([TRUE_PROGRAM], name=f"job{number}", hold=True)
    yield "submit from Python", stopwatch.seconds
    yield from _time_commands(
        farm, "status", "status last", "tasks job* --json", "qstat", "squeue", "release job*"
    )
    yield from _time_commands(farm, "wait job*", "usage", "doctor", "purge job*")


def _time_many_tasks(farm: Farm, count: int) -> Timings:
    yield from _time_commands(farm, f"submit --hold --array 1-{count // 10} --grid x=1..10 -- {TRUE_PROGRAM}")
    yield from _time_commands(
        farm, "status 1", "why 1", "show 1.77", "qstat", "cancel 1 --where x=3", "cancel 1"
    )


def _time_many_nodes(farm: Farm, count: int) -> Timings:
    with contextlib.closing(Claimants(farm.client.url, count)) as claimants:
        farm.client.submit([TRUE_PROGRAM], array="1-1000000")
        claimants.run_calls(count)
        yield from _time_commands(farm, "nodes", "why 1", "sinfo", "tasks 1 --state running")


def _time_large_environment(farm: Farm, size: int) -> Timings:
    variables = {f"VARIABLE{number}": "x" * 100 for number in range(size // 115)}
    yield from _time_commands(farm, f"submit --wait --array 1-1000 -- {TRUE_PROGRAM}", **variables)


def _time_large_output(farm: Farm, size: int) -> Timings:
    yield from _time_commands(farm, f"submit --wait -- head -c {size} /dev/zero", "logs 1")


INPUTS: list[tuple[str, int, int, Callable[[Farm, int], Timings]]] = [
    ("jobs", 20_000, 2, _time_many_jobs),
    ("tasks", 10_000_000, 0, _time_many_tasks),
    ("nodes", 200, 0, _time_many_nodes),
    ("bytes of environment", 500_000, 2, _time_large_environment),
    ("bytes of output", 1_000_000_000, 2, _time_large_output),
]


def run_case(bench: Bench) -> None:
    for unit, full_size, slots, measure_timings in INPUTS:
        large_size, seconds = bench.choose_size(full_size, max(20, full_size // 100)), []
        for size in large_size // 10, large_size:
            with start_farm(bench, slots) as farm:
                seconds.append(dict(measure_timings(farm, size)))
        print(f"  {large_size:,} {unit}")
        for label, duration in seconds[1].items():
            bench.check_at_most(
                f"  {label}: {duration:.2f} s", duration / seconds[0][label], MAX_GROWTH_RATIO
            )
