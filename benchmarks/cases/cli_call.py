"""One call of the command, against an empty Typer app that pings Redis"""

import sys
from functools import partial

from benchmarks.bench import TRUE_PROGRAM, Bench
from benchmarks.farms import FARM_PROGRAM, start_farm, time_command_ms

BASELINE = "empty Typer app"


def run_case(bench: Bench) -> None:
    with start_farm(bench, slots=0) as farm:
        job = farm.run_cli("submit", "--", TRUE_PROGRAM)
        calls = {
            "farm status": [FARM_PROGRAM, "status", job],
            "farm submit": [FARM_PROGRAM, "submit", "--", TRUE_PROGRAM],
        }
        trials = {label: partial(time_command_ms, call, farm.environment) for label, call in calls.items()}
        trials[BASELINE] = partial(
            time_command_ms,
            [sys.executable, "-P", "-m", "benchmarks.peers.typer_ping"],
            {**farm.environment, "FARM_URL": farm.client.url},
        )
        times = bench.measure_medians(trials, "ms", rounds=21)
    for label in calls:
        bench.check_at_most(f"{label} / {BASELINE}", times[label] / times[BASELINE], 1.1)
