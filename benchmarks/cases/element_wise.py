"""Two arrays of 100,000 chained element by element, against two independent ones"""

from functools import partial

from benchmarks.bench import TRUE_PROGRAM, Bench, Stopwatch, require
from benchmarks.farms import Farm, require_task_state, start_farm


def _measure_rate(farm: Farm, count: int, chained: bool) -> float:
    array = {"command": [TRUE_PROGRAM], "array": f"1-{count}"}
    steps = {"first": array, "second": {**array, "after_each": "first"} if chained else array}
    with Stopwatch() as stopwatch:
        job = farm.client.submit_steps(steps)
        job.wait()
    require_task_state(job, "succeeded", 2 * count)
    if chained:
        end_times = {task.index: task.ended_at for task in farm.client.select(f"{job.id}:first").tasks()}
        for task in farm.client.select(f"{job.id}:second").tasks():
            ended, started = end_times[task.index], task.started_at
            require(ended and started and ended <= started, f"task {task.index} waits for its dependency")
    return 2 * count / stopwatch.seconds


def run_case(bench: Bench) -> None:
    count = bench.choose_size(100_000, 200)
    with start_farm(bench, slots=2) as farm:
        trials = {
            "independent": partial(_measure_rate, farm, count, chained=False),
            "chained": partial(_measure_rate, farm, count, chained=True),
        }
        rates = bench.measure_medians(trials, "tasks/s", rounds=1)
    bench.check_at_least("chained / independent", rates["chained"] / rates["independent"], 0.7)
