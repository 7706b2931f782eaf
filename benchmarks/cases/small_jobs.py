"""300 jobs of 5 tasks on 2 slots, submitted one by one from Python"""

from benchmarks.bench import TRUE_PROGRAM, Bench, Stopwatch
from benchmarks.farms import require_task_state, start_farm
from benchmarks.peers.hyperqueue import start_hyperqueue

SLOTS = 2
TASKS_PER_JOB = 5


def run_case(bench: Bench) -> None:
    jobs = bench.choose_size(300, 10)
    with start_farm(bench, SLOTS) as farm, start_hyperqueue(bench, SLOTS) as hyperqueue:

        def time_farm() -> float:
            with Stopwatch() as stopwatch:
                ids = [
                    str(farm.client.submit([TRUE_PROGRAM], array=f"1-{TASKS_PER_JOB}").id)
                    for _ in range(jobs)
                ]
                selection = farm.client.select(*ids)
                selection.wait()
            require_task_state(selection, "succeeded", jobs * TASKS_PER_JOB)
            return stopwatch.seconds

        trials = {
            "farm": time_farm,
            "HyperQueue": lambda: hyperqueue.time_jobs([TRUE_PROGRAM], TASKS_PER_JOB, jobs=jobs),
        }
        seconds = bench.measure_medians(trials, "s", rounds=5)
    bench.check_at_least("farm's rate / HyperQueue's", seconds["HyperQueue"] / seconds["farm"], 2)
