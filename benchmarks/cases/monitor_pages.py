"""The monitor's pages, with 20,000 jobs and a job of 1,000,000 ended tasks in the store"""

import contextlib
import time
from functools import partial

from benchmarks.bench import TRUE_PROGRAM, Bench, Stopwatch
from benchmarks.farms import start_farm
from benchmarks.monitors import Monitor, start_monitor
from farm.store import attempts, nodes
from farm.store.attempts import AttemptRecord
from farm.store.claims import Claim, Claimant
from farm.store.connection import StoreConnection
from farm.store.nodes import NodeRegistration

PAGES = (
    *("/jobs", "/jobs?page=400", "/jobs?q=sweep-7", "/jobs?state=active"),
    *("/jobs/1", "/jobs/1?state=failed", "/jobs/1?state=succeeded&page=60000", "/jobs/1/analysis"),
    *("/jobs/1/main/999", "/jobs/2", "/nodes", "/workers", "/tasks", "/broker", "/metrics"),
)


def _build_report(ordinal: int, number: int) -> attempts.Report:
    """One task in 997 fails, and the others leave a result."""
    failed = ordinal % 997 == 0
    record = AttemptRecord(
        ordinal, number, "exit" if failed else "succeeded", int(failed), None, 0, 20 + ordinal % 97
    )
    return attempts.build_report(record, None if failed else b'{"loss": %d}' % (ordinal % 89))


def _simulate_node(url: str) -> None:
    """Commit every queued task through the real script, as a node that starts nothing."""
    with contextlib.closing(StoreConnection(url)) as connection:
        registration = NodeRegistration("sim", "sim", "sim", 1, "", 1, 1 << 40, [], {}, [])
        nodes.register_node(connection, registration, None)
        claimant, serial = Claimant(connection, "sim", "s"), 0
        claim: Claim | None = None
        while claim or not serial:
            if serial % 50 == 0:
                nodes.send_heartbeat(connection, registration, consuming=True, worker_pid=None)
            serial += 1
            reports = list(map(_build_report, claim.ordinals, claim.numbers, strict=False)) if claim else []
            claim = claimant.commit_and_claim(
                claim.serial if claim else None, reports, serial=serial, claim_next=True, task_duration=50
            )
        nodes.set_node_state(connection, "sim", "leave")


def _time_page_ms(monitor: Monitor, path: str) -> float:
    with Stopwatch() as stopwatch:
        monitor.get_page(path)
    return 1000 * stopwatch.seconds


def run_case(bench: Bench) -> None:
    task_count, job_count = bench.choose_size(1_000_000, 2000), bench.choose_size(20_000, 50)
    with start_farm(bench, slots=0) as farm:
        farm.client.submit([TRUE_PROGRAM], array=f"1-{task_count // 10}", grid={"rate": list(range(10))})
        _simulate_node(farm.client.url)
        for number in range(job_count):
            farm.client.submit([TRUE_PROGRAM], array="1-5", name=f"sweep-{number}")
        with start_monitor(farm) as monitor:
            while monitor.get_metric('farm_jobs{state="queued"}') < job_count:
                time.sleep(0.1)
            times = bench.measure_medians(
                {path: partial(_time_page_ms, monitor, path) for path in PAGES}, "ms", 5
            )
            bench.report_value(
                "the monitor's memory", monitor.get_metric("process_resident_memory_bytes") / 1e6, "MB"
            )
    bench.check_at_most("the slowest page", max(times.values()), 300, "ms")
