"""From a submission in Python to the task's start, on an idle farm"""

import time
from collections.abc import Callable

from benchmarks.bench import Bench
from benchmarks.farms import start_farm
from benchmarks.peers.hyperqueue import start_hyperqueue

SLOTS = 2
IDLE_SECONDS = 0.2


def run_case(bench: Bench) -> None:
    # The task reads the clock itself, so no scheduler's timestamps are used. Both start bash.
    timestamp_path = bench.directory / "started"
    command = ["/bin/bash", "-c", 'echo "${EPOCHREALTIME/,/.}" >"$0"', str(timestamp_path)]

    def measure_latency_ms(submit_and_wait: Callable[[], object]) -> float:
        timestamp_path.unlink(missing_ok=True)
        time.sleep(IDLE_SECONDS)
        submitted = time.time()
        submit_and_wait()
        return 1000 * (float(timestamp_path.read_text()) - submitted)

    with start_farm(bench, SLOTS) as farm, start_hyperqueue(bench, SLOTS) as hyperqueue:
        trials = {
            "farm": lambda: measure_latency_ms(lambda: farm.client.submit(command).wait()),
            "HyperQueue": lambda: measure_latency_ms(lambda: hyperqueue.time_jobs(command, 1)),
        }
        delays = bench.measure_medians(trials, "ms", rounds=41)
    bench.check_at_most("farm / HyperQueue", delays["farm"] / delays["HyperQueue"], 1)
