"""20,000 x /bin/echo on 2 slots of a remote node, with and without shipping to the head"""

from collections.abc import Callable

from benchmarks.bench import Bench, Stopwatch
from benchmarks.farms import require_task_state, start_farm
from benchmarks.remote_nodes import start_remote_node, wait_for_shipping
from farm import Client


def run_case(bench: Bench) -> None:
    count = bench.choose_size(20_000, 200)
    with start_farm(bench, slots=0) as shipping, start_farm(bench, slots=0) as keeping:
        home = start_remote_node(bench, shipping, slots=2)
        start_remote_node(bench, keeping, slots=2, ships=False)
        trials: dict[str, Callable[[], float]] = {}
        for label, farm in ("with shipping", shipping), ("without", keeping):

            def measure_rate(client: Client = farm.client) -> float:
                with Stopwatch() as stopwatch:
                    job = client.submit(["/bin/echo", "{index}"], array=f"1-{count}")
                    job.wait()
                require_task_state(job, "succeeded", count)
                wait_for_shipping(home)
                return count / stopwatch.seconds

            trials[label] = measure_rate
        rates = bench.measure_medians(trials, "tasks/s", rounds=7)
    bench.check_at_least("with / without", rates["with shipping"] / rates["without"], 0.97)
