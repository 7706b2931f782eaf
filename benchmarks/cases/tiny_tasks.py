"""20,000 x /bin/true on 2 slots, from `farm submit --wait` to its return"""

import shutil
from collections.abc import Callable

from benchmarks.bench import TRUE_PROGRAM, Bench, Stopwatch
from benchmarks.farms import require_task_state, start_farm
from benchmarks.peers import celery, dask, shell
from benchmarks.peers.hyperqueue import start_hyperqueue

SLOTS = 2


def run_case(bench: Bench) -> None:
    count = bench.choose_size(20_000, 200)
    with start_farm(bench, SLOTS) as farm:

        def measure_farm_rate(*arguments: str) -> float:
            with Stopwatch() as stopwatch:
                job = farm.run_cli("submit", "--wait", f"--array=1-{count}", "--", TRUE_PROGRAM, *arguments)
            require_task_state(farm.client.job(job), "succeeded", count)
            return count / stopwatch.seconds

        trials: dict[str, Callable[[], float]] = {
            "farm": measure_farm_rate,
            "xargs -P2": lambda: count / shell.time_xargs(TRUE_PROGRAM, count, SLOTS),
            "farm, an argument each": lambda: measure_farm_rate("{index}"),
            "xargs -P2 -n1": lambda: count / shell.time_xargs(TRUE_PROGRAM, count, SLOTS, with_argument=True),
        }
        rates = bench.measure_medians(trials, "tasks/s", rounds=5)

    # The slower peers get fewer tasks. Their start-up is not timed, so that does not count against them.
    peer_count = count // 4
    with start_hyperqueue(bench, SLOTS) as hyperqueue:
        rates["HyperQueue"] = peer_count / hyperqueue.time_jobs([TRUE_PROGRAM], peer_count)
    rates["one Celery message each"] = peer_count / celery.time_tasks(bench, TRUE_PROGRAM, peer_count, SLOTS)
    with dask.start_dask(bench, SLOTS) as client:
        rates["Dask"] = peer_count / dask.time_tasks(client, TRUE_PROGRAM, peer_count)
    if shutil.which("parallel"):
        rates["GNU parallel"] = peer_count / shell.time_parallel(TRUE_PROGRAM, peer_count, SLOTS)
    else:
        print("  GNU parallel is not on PATH, and is left out.")

    for peer, rate in rates.items():
        if peer not in trials:
            bench.report_value(
                peer, rate, "tasks/s", f"{peer_count:,} tasks; farm is {rates['farm'] / rate:.1f}x"
            )
    bench.check_at_least("farm / xargs", rates["farm"] / rates["xargs -P2"], 1.2)
    bench.check_at_least(
        "the same with an argument", rates["farm, an argument each"] / rates["xargs -P2 -n1"], 1.2
    )
