"""2,560 x `sleep 0.1` on 64 slots, as a share of the ideal rate"""

from benchmarks.bench import Bench, Stopwatch
from benchmarks.farms import require_task_state, start_farm
from benchmarks.peers.hyperqueue import start_hyperqueue

TASK_SECONDS = 0.1
COMMAND = ["/bin/sleep", str(TASK_SECONDS)]


def run_case(bench: Bench) -> None:
    count, slots = bench.choose_size(2560, 32), bench.choose_size(64, 8)
    ideal_seconds = count * TASK_SECONDS / slots
    with start_farm(bench, slots) as farm, start_hyperqueue(bench, slots) as hyperqueue:

        def measure_farm_efficiency() -> float:
            with Stopwatch() as stopwatch:
                job = farm.client.submit(COMMAND, array=f"1-{count}")
                job.wait()
            require_task_state(job, "succeeded", count)
            return 100 * ideal_seconds / stopwatch.seconds

        trials = {
            "farm": measure_farm_efficiency,
            "HyperQueue": lambda: 100 * ideal_seconds / hyperqueue.time_jobs(COMMAND, count),
        }
        efficiencies = bench.measure_medians(trials, "%", rounds=5)
    bench.check_at_least("farm's share of the ideal", efficiencies["farm"], 92, "%")
