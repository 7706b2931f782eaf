"""A chain of 200 tasks, each waiting for the one before"""

from itertools import pairwise
from typing import Any

from benchmarks.bench import TRUE_PROGRAM, Bench, Stopwatch, require
from benchmarks.farms import require_task_state, start_farm
from benchmarks.peers.hyperqueue import start_hyperqueue

SLOTS = 2


def run_case(bench: Bench) -> None:
    step_count = bench.choose_size(200, 10)
    steps: dict[str, dict[str, Any]] = {f"link{n}": {"command": [TRUE_PROGRAM]} for n in range(step_count)}
    for upstream, downstream in pairwise(steps):
        steps[downstream]["after"] = upstream

    with start_farm(bench, SLOTS) as farm, start_hyperqueue(bench, SLOTS) as hyperqueue:

        def measure_farm_rate() -> float:
            with Stopwatch() as stopwatch:
                job = farm.client.submit_steps(steps)
                job.wait()
            require_task_state(job, "succeeded", step_count)
            tasks = {task.step: task for task in job.tasks()}
            for upstream, downstream in pairwise(steps):
                ended, started = tasks[upstream].ended_at, tasks[downstream].started_at
                require(
                    ended and started and ended <= started, f"{downstream} starts when {upstream} has ended"
                )
            return step_count / stopwatch.seconds

        def measure_hyperqueue_rate() -> float:
            return step_count / hyperqueue.time_jobs([TRUE_PROGRAM], step_count, chained=True)

        rates = bench.measure_medians(
            {"farm": measure_farm_rate, "HyperQueue": measure_hyperqueue_rate}, "links/s", rounds=3
        )
    bench.check_at_least("farm / HyperQueue", rates["farm"] / rates["HyperQueue"], 5)
