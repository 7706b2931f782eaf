"""Fan-out to 1,000,000 tasks and fan-in from them: the longest time that one call blocks Redis"""

from typing import Any, cast

from benchmarks.bench import TRUE_PROGRAM, Bench, require
from benchmarks.farms import Farm, start_farm

MAX_CALL_MS = 50


def _build_steps(source: str, count: int, dependency_option: str) -> dict[str, dict[str, Any]]:
    # The parameter that all three share makes `after_each` one-to-many and then many-to-one.
    common = {"command": [TRUE_PROGRAM], "grid": {"part": ["only"]}}
    return {
        "source": {**common, "command": [source]},
        "wide": {**common, "array": f"1-{count}", dependency_option: "source"},
        "sink": {**common, dependency_option: "wide"},
    }


def _measure_longest_call(
    farm: Farm, steps: dict[str, dict[str, Any]], expected_counts: dict[str, int]
) -> float:
    """Run a job, and return Redis's latency record for its slowest command, in whole milliseconds."""
    farm.redis.config_set("latency-monitor-threshold", 1)
    farm.redis.latency_reset()
    counts = farm.client.submit_steps(steps).wait().counts
    require(counts == expected_counts, f"the job ends as {expected_counts}, not {counts}")
    events = cast(list[list[Any]], farm.redis.latency_latest())
    return float(max((event[3] for event in events if event[0].endswith(b"command")), default=0))


def run_case(bench: Bench) -> None:
    count = bench.choose_size(1_000_000, 300)
    with start_farm(bench, slots=2) as farm:
        for dependency_option in ("after", "after_each"):
            longest = _measure_longest_call(
                farm,
                _build_steps("/bin/false", count, dependency_option),
                {"failed": 1, "skipped": count + 1},
            )
            bench.check_at_most(f"{dependency_option}: a failure skips all", longest, MAX_CALL_MS, "ms")

        # One run of the wide step serves both kinds of fan-in, since it takes minutes.
        steps = _build_steps(TRUE_PROGRAM, count, "after_each")
        steps["report"] = {"command": [TRUE_PROGRAM], "after": "wide"}
        longest = _measure_longest_call(farm, steps, {"succeeded": count + 3})
        bench.check_at_most("fan-out and fan-in succeed", longest, MAX_CALL_MS, "ms")
