"""1 GB of incompressible output from a remote node: shipping, reading, memory and other commands"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.bench import Bench, Stopwatch, require
from benchmarks.farms import require_task_state, start_farm
from benchmarks.remote_nodes import start_remote_node, wait_for_shipping


def _read_peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def run_case(bench: Bench) -> None:
    size = bench.choose_size(10**9, 10**7)
    with start_farm(bench, slots=0) as farm:
        home, client = start_remote_node(bench, farm, slots=1), farm.client

        def ship_output(byte_count: int) -> int:
            job = client.submit(["head", "-c", str(byte_count), "/dev/urandom"])
            job.wait()
            require_task_state(job, "succeeded", 1)
            wait_for_shipping(home)
            return job.id

        def time_request_ms() -> float:
            time.sleep(0.02)
            with Stopwatch() as request:
                client.submit(["true"], hold=True)
            return 1000 * request.seconds

        ship_output(10**7)
        [node] = client.nodes()
        [agent] = (each.pid for each in psutil.Process(node.pid).children() if each.name() == "farm-agent")
        server = int(next(Path(farm.environment["FARM_HOME"]).glob("*/server.pid")).read_text().split()[0])
        pids = {"the node's agent": agent, "the head's server": server}
        peaks = {label: _read_peak_megabytes(pid) for label, pid in pids.items()}
        idle_times, busy_times = [time_request_ms() for _ in range(30)], []
        with ThreadPoolExecutor() as threads, Stopwatch() as shipping:
            future = threads.submit(ship_output, size)
            while not future.done():
                busy_times.append(time_request_ms())
        with Stopwatch() as reading:
            read_size = sum(len(output.data) for output in client.job(future.result()).output())
        require(read_size == size, f"{size} bytes are read back, not {read_size}")
        bench.report_value("submit until synced on the head and deleted", shipping.seconds, "s")
        bench.report_value("read back on the head", reading.seconds, "s")
        for label, pid in pids.items():
            bench.check_at_most(f"more memory in {label}", _read_peak_megabytes(pid) - peaks[label], 30, "MB")
        for label, times in ("idle", idle_times), ("during shipping", busy_times):
            bench.report_value(
                f"a submission, {label}", statistics.median(times), "ms", f"max {max(times):.0f}"
            )
