"""Single claims and commits a second, from 200 simulated nodes"""

from contextlib import closing

from benchmarks.bench import TRUE_PROGRAM, Bench
from benchmarks.claimants import Claimants
from benchmarks.farms import start_farm

NODE_COUNT = 200


def _measure_claim_rate(bench: Bench, job_count: int, slots: int) -> tuple[float, float]:
    with start_farm(bench, 0) as farm, closing(Claimants(farm.client.url, NODE_COUNT, slots)) as claimants:
        for _ in range(job_count):
            farm.client.submit([TRUE_PROGRAM], array="1-1000000")
        return sorted(claimants.run_calls(bench.choose_size(30_000, 2000)) for _ in range(3))[1]


def run_case(bench: Bench) -> None:
    for label, job_count in ("one array", 1), ("20 arrays", 20):
        rate, microseconds = _measure_claim_rate(bench, job_count, 1)
        bench.report_value(f"{label}: time in Redis", microseconds, "us a call")
        bench.check_at_least(label, rate, 10_000, "calls/s")
        # Each task now lasts longer than a job's time slice, so every claim has to select a new step.
        rate, microseconds = _measure_claim_rate(bench, job_count, 16)
        bench.report_value(
            f"{label}, 16 slots a node", rate, "calls/s", f"{microseconds:.0f} us a call in Redis"
        )
