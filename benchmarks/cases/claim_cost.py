"""Redis's time for a commit and claim with 20,000 jobs waiting, against 100"""

import contextlib
from collections.abc import Callable
from statistics import median

from benchmarks.bench import TRUE_PROGRAM, Bench
from benchmarks.claimants import Claimants
from benchmarks.farms import start_farm
from farm.model.job.options import SubmitOptions

JOB_KINDS: dict[str, Callable[[int], SubmitOptions]] = {
    "runnable, identical": lambda number: {},
    "runnable, distinct --mem": lambda number: {"mem": f"{number + 1}M"},
    "unschedulable, distinct --cpus": lambda number: {"cpus": number + 100},
    "each for an absent node": lambda number: {"node": f"absent{number}"},
    "waiting for a licence": lambda number: {"resource": {"licence": 1}, "priority": 1},
}


def run_case(bench: Bench) -> None:
    small_count, large_count, call_count = 100, bench.choose_size(20_000, 300), bench.choose_size(1000, 100)
    for label, get_options in JOB_KINDS.items():
        with start_farm(bench, 0) as farm, contextlib.closing(Claimants(farm.client.url, 10)) as claimants:
            farm.client.set_config("resources.licence", 1)
            # Jobs of two tasks, so that every other claim has to select a new step.
            costs: list[float] = []
            submitted_count = 0
            for count in small_count, large_count:
                for number in range(submitted_count, count):
                    farm.client.submit([TRUE_PROGRAM], **(get_options(number) | {"array": "1-1000"}))
                submitted_count = count
                trials: list[float] = []
                for _ in range(3):
                    for _ in range(call_count // 2 + 10):
                        farm.client.submit(
                            [TRUE_PROGRAM], array="1-2", priority=1 if label.startswith("runnable") else 0
                        )
                    trials.append(claimants.run_calls(call_count)[1])
                costs.append(median(trials))
        bench.report_value(label, costs[0], "us", f"{costs[1]:.0f} us with {large_count:,}")
        bench.check_at_most(f"{label}: growth", costs[1] / costs[0], 1.5)
