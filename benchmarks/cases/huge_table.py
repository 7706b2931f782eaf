"""A table of 1,000,000 rows against one of 100,000: submitting it, exporting its results, running it again"""

import subprocess
from typing import Any, cast

from benchmarks.bench import TRUE_PROGRAM, Bench, Stopwatch, require
from benchmarks.farms import FARM_PROGRAM, Farm, require_task_state, start_farm
from farm.store import attempts, nodes
from farm.store.attempts import AttemptRecord
from farm.store.claims import Claimant
from farm.store.connection import StoreConnection
from farm.store.nodes import NodeRegistration

MAX_CALL_MS = 50
# Linear growth for ten times the input, plus 25% for noise.
MAX_GROWTH_RATIO = 12.5


def _report_successes(farm: Farm) -> None:
    """Simulate a node, since running a million real tasks would only add minutes to the set-up."""
    connection = StoreConnection(farm.client.url)
    registration = NodeRegistration("sim", "sim", "sim", 1, "/nowhere", 1, 2**30, (), {}, ())
    nodes.register_node(connection, registration, None)
    nodes.send_heartbeat(connection, registration, consuming=True, worker_pid=None)
    claimant = Claimant(connection, "sim", "sim")
    claim = claimant.commit_and_claim(None, [], serial=1, claim_next=True)
    while claim:
        if claim.serial % 20 == 0:
            nodes.send_heartbeat(connection, registration, consuming=True, worker_pid=None)
        reports = [
            attempts.build_report(
                AttemptRecord(ordinal, 1, "succeeded", 0, None, 0, 1000, 900, 2048, 0, 0),
                b'{"score": %d.5, "label": "x"}' % ordinal,
            )
            for ordinal in claim.ordinals
        ]
        claim = claimant.commit_and_claim(
            claim.serial, reports, serial=claim.serial + 1, claim_next=True, task_duration=1
        )
    connection.close()


def _run_trial(bench: Bench, row_count: int) -> dict[str, float]:
    table_path, export_path = bench.directory / "sheet.csv", bench.directory / "results.csv"
    with table_path.open("w") as file:
        file.write("sample,reads,depth\n")
        file.writelines(f"s{row:07},/data/s{row:07}.fq.gz,{row % 60}\n" for row in range(row_count))
    submit = ["submit", "--each", str(table_path), "--skip-done", "--", TRUE_PROGRAM, "{sample}", "{reads}"]
    seconds, longest = {}, 0

    with start_farm(bench, slots=0) as farm:
        farm.redis.config_set("latency-monitor-threshold", 1)

        def time_command(label: str, *arguments: str) -> None:
            nonlocal longest
            farm.redis.latency_reset()
            with export_path.open("w") as file, Stopwatch() as stopwatch:
                process = subprocess.run(
                    [FARM_PROGRAM, *arguments], env=farm.environment, stdout=file, stderr=subprocess.PIPE
                )
            require(process.returncode == 0, f"farm {arguments[0]} succeeds: {process.stderr!r}")
            events = cast(list[list[Any]], farm.redis.latency_latest())
            longest = max([longest, *(event[3] for event in events if event[0].endswith(b"command"))])
            seconds[label] = stopwatch.seconds
            bench.report_value(f"{row_count:,} rows: {label}", stopwatch.seconds, "s")

        time_command("submit", *submit)
        _report_successes(farm)
        time_command("export", "results", "1", "--csv")
        with export_path.open() as file:
            require(sum(",x," in line for line in file) == row_count, "every row has its result")
        time_command("submit again, all reused", *submit)
        require_task_state(farm.client.job(2), "succeeded", row_count)
    bench.check_at_most(f"{row_count:,} rows: longest call of the store", longest, MAX_CALL_MS, "ms")
    return seconds


def run_case(bench: Bench) -> None:
    row_count = bench.choose_size(100_000, 300)
    small, large = _run_trial(bench, row_count), _run_trial(bench, 10 * row_count)
    for label in small:
        bench.check_at_most(f"{label}, ten times the rows", large[label] / small[label], MAX_GROWTH_RATIO)
