"""Submit, status, hold and cancel of 1,000,000 tasks, against the same for 10"""

from functools import partial

from benchmarks.bench import TRUE_PROGRAM, Bench, Stopwatch, require
from benchmarks.farms import Farm, require_task_state, start_farm
from benchmarks.peers.hyperqueue import start_hyperqueue

SMALL_COUNT, HUGE_COUNT = 10, 1_000_000


def _time_cli(farm: Farm, count: int) -> float:
    with Stopwatch() as stopwatch:
        job = farm.run_cli("submit", f"--array=1-{count}", "--", TRUE_PROGRAM)
        for command in ("status", "hold", "cancel"):
            farm.run_cli(command, job)
    require_task_state(farm.client.job(job), "cancelled", count)
    return 1000 * stopwatch.seconds


def _time_python_api(farm: Farm, count: int) -> float:
    with Stopwatch() as stopwatch:
        job = farm.client.submit([TRUE_PROGRAM], array=f"1-{count}")
        sizes = {job.status().total, job.hold().tasks, job.cancel().tasks}
    require(sizes == {count}, f"each call reaches {count} tasks")
    require_task_state(job, "cancelled", count)
    return 1000 * stopwatch.seconds


def run_case(bench: Bench) -> None:
    # With no node, so that no task runs meanwhile.
    with start_farm(bench, slots=0) as farm:
        for interface, trial, rounds in (
            ("by command", _time_cli, 7),
            ("from Python", _time_python_api, 101),
        ):
            trials = {
                f"{count:,} tasks {interface}": partial(trial, farm, count)
                for count in (SMALL_COUNT, HUGE_COUNT)
            }
            small, huge = bench.measure_medians(trials, "ms", rounds).values()
            bench.check_at_most(f"{HUGE_COUNT:,} / {SMALL_COUNT} {interface}", huge / small, 1.2)

    count = bench.choose_size(200_000, 1000)
    with start_hyperqueue(bench, slots=0) as hyperqueue, Stopwatch() as stopwatch:
        hyperqueue.submit_job([TRUE_PROGRAM], count)
    bench.report_value(
        f"HyperQueue, submission only of {count:,} from Python", 1000 * stopwatch.seconds, "ms"
    )
