"""The store's memory per task, waiting and finished"""

from typing import Any, cast

from benchmarks.bench import TRUE_PROGRAM, Bench
from benchmarks.farms import Farm, require_task_state, start_farm

QUEUED_COUNT = 1_000_000
SWEEPS: dict[str, dict[str, Any]] = {
    "array": {"array": f"1-{QUEUED_COUNT}"},
    "grid": {"grid": {name: [f"{name}{n}" for n in range(100)] for name in "abc"}},
}


def _read_used_bytes(farm: Farm) -> int:
    """Return Redis's allocated memory without its buffers, which depend on traffic and not on tasks."""
    memory = cast(dict[str, int], farm.redis.info("memory"))
    return memory["used_memory"] - memory["mem_clients_normal"] - memory["mem_aof_buffer"]


def run_case(bench: Bench) -> None:
    # The first job on each farm loads the scripts, which later jobs share.
    with start_farm(bench, slots=0) as farm:
        farm.client.submit([TRUE_PROGRAM]).progress()
        for kind, sweep in SWEEPS.items():
            before = _read_used_bytes(farm)
            require_task_state(farm.client.submit([TRUE_PROGRAM], **sweep), "queued", QUEUED_COUNT)
            bench.check_at_most(
                f"waiting, {kind} of {QUEUED_COUNT:,}",
                (_read_used_bytes(farm) - before) / QUEUED_COUNT,
                2,
                "bytes",
            )

    count = bench.choose_size(100_000, 500)
    with start_farm(bench, slots=2) as farm:
        farm.client.submit([TRUE_PROGRAM], array="1-100").wait()
        before = _read_used_bytes(farm)
        job = farm.client.submit([TRUE_PROGRAM], array=f"1-{count}")
        job.wait()
        require_task_state(job, "succeeded", count)
        bench.check_at_most(
            f"finished, array of {count:,}", (_read_used_bytes(farm) - before) / count, 150, "bytes"
        )
