"""Cancel a running job of a million short tasks, as a whole and by an index range"""

from tests.support.cancellation import cancel_while_running

RUNS = 3
TOTAL = 1_000_000


def run(cluster, runs, random):
    cluster.start_node("n1", 2)
    cluster.start_node("n2", 2)
    for _ in range(runs):
        for selector_suffix in ("", f".1-{TOTAL}"):
            run_count = cancel_while_running(cluster, TOTAL, random.randint(1000, 10_000), selector_suffix)
            print(
                f"  {run_count:,} ran before `farm cancel JOB{selector_suffix}` returned, none after",
                flush=True,
            )
