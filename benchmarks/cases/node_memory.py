"""A node of 128 slots: its time to start, and its memory idle and busy"""

import time

import psutil

from benchmarks.bench import Bench, Stopwatch, require
from benchmarks.farms import start_farm

TIMEOUT_SECONDS = 120
SETTLE_SECONDS = 2


def _list_processes(pid: int) -> tuple[list[psutil.Process], list[psutil.Process]]:
    """Return the node's own processes and those of its tasks."""
    node = psutil.Process(pid)
    process_tree = [node, *node.children(recursive=True)]
    tasks = [process for process in process_tree if process.name() == "sleep"]
    return [process for process in process_tree if process not in tasks], tasks


def _measure_megabytes(pid: int) -> float:
    """Return the proportional set size, which counts a shared page once."""
    time.sleep(SETTLE_SECONDS)
    return float(sum(process.memory_full_info().pss for process in _list_processes(pid)[0])) / 1e6


def run_case(bench: Bench) -> None:
    slots = bench.choose_size(128, 4)
    with start_farm(bench, slots=0) as farm:
        with Stopwatch() as stopwatch:
            farm.run_cli("node", "start", "--detach", f"--slots={slots}")
        bench.check_at_most("start, until it accepts tasks", stopwatch.seconds, 2, "s")
        [node] = farm.client.nodes()
        idle = _measure_megabytes(node.pid)
        bench.check_at_most("idle", idle, 100, "MB")

        job = farm.client.submit(["/bin/sleep", "3600"], array=f"1-{slots}")
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while job.progress().counts != {"running": slots} or len(_list_processes(node.pid)[1]) < slots:
            require(time.monotonic() < deadline, f"{slots} tasks run at once")
            time.sleep(0.2)
        bench.check_at_most("more per busy slot", (_measure_megabytes(node.pid) - idle) / slots, 15, "MB")
        job.cancel()
