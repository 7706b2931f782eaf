"""20,000 x /bin/true on 2 slots, as another user on a shared farm and on a single-account farm"""

import contextlib
import os
from collections.abc import Iterator
from functools import partial

from benchmarks.bench import TRUE_PROGRAM, Bench, Stopwatch
from benchmarks.farms import require_task_state, start_farm
from farm import Client
from farm.store.connection import StoreConnection
from farm.store.sharing import share_farm

SLOTS = 2
ACCOUNT = "nobody"


@contextlib.contextmanager
def _start_shared_farm(bench: Bench) -> Iterator[Client]:
    with start_farm(bench, 0) as farm:
        with contextlib.closing(StoreConnection(farm.client.url)) as connection:
            share_farm(connection)
        farm.client.set_config("system_accounts", [ACCOUNT])
        farm.environment["FARM_URL"] = farm.client.url
        farm.run_cli("node", "start", "--detach", f"--slots={SLOTS}")
        farm.environment["FARM_URL"] = ""
        with Client(farm.client.url, owner=ACCOUNT) as client:
            yield client


def _measure_rate(client: Client, count: int) -> float:
    with Stopwatch() as stopwatch:
        job = client.submit([TRUE_PROGRAM], array=f"1-{count}", cwd="/")
        job.wait()
    require_task_state(job, "succeeded", count)
    return count / stopwatch.seconds


def run_case(bench: Bench) -> None:
    if os.geteuid():
        print("  A shared farm needs root, so this case is left out.")
        return
    count = bench.choose_size(20_000, 200)
    with start_farm(bench, SLOTS) as farm, _start_shared_farm(bench) as shared_client:
        clients = {"single-account": farm.client, "shared": shared_client}
        trials = {name: partial(_measure_rate, client, count) for name, client in clients.items()}
        rates = bench.measure_medians(dict(trials), "tasks/s", rounds=5)
    bench.check_at_least("shared / single-account", rates["shared"] / rates["single-account"], 0.85)
