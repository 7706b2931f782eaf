"""Tasks of mixed lengths and of 15 ms on 2 slots, and tiny ones on a node that is 5 ms from its store"""

import random
import subprocess

from benchmarks.bench import TRUE_PROGRAM, Bench, Stopwatch
from benchmarks.farms import require_task_state, start_farm
from benchmarks.latency_proxy import start_latency_proxy
from benchmarks.peers import shell

SLOTS = 2
DELAY_SECONDS = 0.005


def _measure_sleep_tasks(bench: Bench, label: str, durations: list[str]) -> None:
    table = bench.directory / "lengths.txt"
    table.write_text("\n".join(durations))
    with start_farm(bench, SLOTS) as farm:

        def time_farm() -> float:
            with Stopwatch() as stopwatch:
                job = farm.run_cli("submit", "--wait", f"--grid=t=@{table}", "--", "sleep", "{t}")
            require_task_state(farm.client.job(job), "succeeded", len(durations))
            return stopwatch.seconds

        def time_xargs() -> float:
            with Stopwatch() as stopwatch:
                subprocess.run(["xargs", f"-P{SLOTS}", "-n1", "-a", table, "sleep"], check=True)
            return stopwatch.seconds

        trials = {f"{label}: farm": time_farm, f"{label}: xargs": time_xargs}
        farm_seconds, xargs_seconds = bench.measure_medians(trials, "s", rounds=3).values()
    bench.report_value(f"{label}: farm's rate / xargs's", xargs_seconds / farm_seconds, "x")


def _measure_remote_node(bench: Bench) -> None:
    count = bench.choose_size(10_000, 200)
    with start_farm(bench, 0) as farm, start_latency_proxy(farm.client.url, DELAY_SECONDS) as url:
        farm.environment["FARM_URL"] = url
        farm.run_cli("node", "start", "--detach", f"--slots={SLOTS}")
        farm.environment["FARM_URL"] = ""
        with Stopwatch() as stopwatch:
            job = farm.run_cli("submit", "--wait", f"--array=1-{count}", "--", TRUE_PROGRAM)
        require_task_state(farm.client.job(job), "succeeded", count)
        farm.client.stop_node(farm.client.nodes()[0].name)
    ratio = shell.time_xargs(TRUE_PROGRAM, count, SLOTS) / stopwatch.seconds
    bench.report_value("5 ms each way", count / stopwatch.seconds, "tasks/s", f"{ratio:.2f}x a local xargs")


def run_case(bench: Bench) -> None:
    mixed = random.Random(1).choices(
        ["0", "0.005", "0.05", "1"], [900, 80, 18, 2], k=bench.choose_size(3000, 100)
    )
    _measure_sleep_tasks(bench, "mixed", mixed)
    _measure_sleep_tasks(bench, "15 ms", ["0.015"] * bench.choose_size(600, 20))
    _measure_remote_node(bench)
