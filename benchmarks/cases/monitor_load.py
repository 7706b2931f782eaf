"""20,000 x /bin/true on 2 slots, with the monitor attached and without"""

from contextlib import suppress
from statistics import median

from benchmarks.bench import TRUE_PROGRAM, Bench, Stopwatch
from benchmarks.farms import require_task_state, start_farm
from benchmarks.monitors import Monitor, start_monitor
from farm.errors import WaitTimeoutError

CPU_METRIC = "process_cpu_seconds_total"


def run_case(bench: Bench) -> None:
    count = bench.choose_size(20_000, 200)
    cpu_percentages: dict[bool, list[float]] = {False: [], True: []}
    with start_farm(bench, 2) as farm:

        def measure_rate(viewer: Monitor | None = None) -> float:
            with Stopwatch() as stopwatch:
                job = farm.client.submit([TRUE_PROGRAM], array=f"1-{count}")
                while not job.status().final:
                    # A browser polls at most once per second.
                    for path in (f"/jobs/{job}", f"/jobs/{job}/analysis"):
                        if viewer:
                            viewer.get_page(path)
                    with suppress(WaitTimeoutError):
                        job.wait(timeout=1)
            require_task_state(job, "succeeded", count)
            return count / stopwatch.seconds

        def measure_with_monitor(viewed: bool) -> float:
            with start_monitor(farm) as monitor:
                before = monitor.get_metric(CPU_METRIC)
                rate = measure_rate(monitor if viewed else None)
                cpu_percentages[viewed].append(100 * (monitor.get_metric(CPU_METRIC) - before) * rate / count)
                return rate

        trials = {
            "alone": measure_rate,
            "with the monitor": lambda: measure_with_monitor(False),
            "with the job's page open": lambda: measure_with_monitor(True),
        }
        alone, attached, viewed = bench.measure_medians(trials, "tasks/s", rounds=5).values()
    bench.report_value(
        "the monitor's CPU",
        median(cpu_percentages[False]),
        "%",
        f"{median(cpu_percentages[True]):.1f}% with the page",
    )
    bench.check_at_least("with the monitor / alone", attached / alone, 0.85)
    bench.check_at_least("with the job's page open / alone", viewed / alone, 0.85)
