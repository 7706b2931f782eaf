"""A workbook of 100,000 rows and --sample 1000 from 10^12 points, each against a tenth of that size"""

import subprocess
import sys

from benchmarks.bench import Bench
from tests.support.workbooks import write_workbook

# Linear growth for ten times the input, plus 25% for noise.
MAX_GROWTH_RATIO = 12.5
_PROGRAM = """
import re, time
from farm import JobSpec
started = time.process_time()
JobSpec.single(["true"], **{options!r})
seconds = time.process_time() - started
print(seconds, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024)
"""


def _measure_growth(bench: Bench, title: str, options_by_size: dict[int, dict[str, object]]) -> None:
    figures = []
    for size, options in options_by_size.items():
        output = subprocess.check_output([sys.executable, "-c", _PROGRAM.format(options=options)])
        seconds, peak_mib = map(float, output.split())
        bench.report_value(f"{title} of {size:,}: CPU time", seconds, "s")
        bench.report_value(f"{title} of {size:,}: peak memory", peak_mib, "MiB")
        figures.append((seconds, peak_mib))
    for label, small, large in zip(("CPU time", "peak memory"), *figures, strict=True):
        bench.check_at_most(f"{title}: {label}, ten times the size", large / small, MAX_GROWTH_RATIO)


def run_case(bench: Bench) -> None:
    row_count = bench.choose_size(10_000, 100)
    workbooks: dict[int, dict[str, object]] = {}
    for count in (row_count, 10 * row_count):
        rows = [[f"s{row:07}", f"/data/s{row:07}.fq.gz", row % 60] for row in range(count)]
        path = bench.directory / f"{count}.xlsx"
        write_workbook(path, samples=[["sample", "reads", "depth"], *rows])
        workbooks[count] = {"each": str(path)}
    _measure_growth(bench, "workbook", workbooks)
    grid = [f"{name}=1..1000" for name in "abcd"]
    _measure_growth(bench, "sample", {count: {"grid": grid, "sample": count} for count in (100, 1000)})
