"""One call of a shim, against the farm command that does the same"""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.farms import FARM_PROGRAM, start_farm, time_command_ms


def run_case(bench: Bench) -> None:
    with start_farm(bench, slots=0) as farm, tempfile.TemporaryDirectory() as shims:
        script = f"{shims}/job.sh"
        Path(script).write_text("#!/bin/sh\ntrue\n")
        farm.run_cli("shims", shims)
        job = farm.run_cli("submit", script)
        calls = {
            "farm submit": [FARM_PROGRAM, "submit", script],
            "qsub": [f"{shims}/qsub", script],
            "sbatch": [f"{shims}/sbatch", script],
            "farm status": [FARM_PROGRAM, "status", job],
            "qstat": [f"{shims}/qstat", job],
            "squeue": [f"{shims}/squeue", "-j", job],
        }
        trials = {label: partial(time_command_ms, call, farm.environment) for label, call in calls.items()}
        times = bench.measure_medians(trials, "ms", rounds=21)
    for shim, farm_command in {
        "qsub": "submit",
        "sbatch": "submit",
        "qstat": "status",
        "squeue": "status",
    }.items():
        bench.check_at_most(f"{shim} / farm {farm_command}", times[shim] / times[f"farm {farm_command}"], 1.0)
